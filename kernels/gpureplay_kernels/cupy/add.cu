// Places and scatters one step in a single launch, for a ring without frames or counted steps.
// Every block reads HEAD and TAIL as they were before the step, so those two are left to the last that arrives.
#include "block.cuh"
#include "copy.cuh"
#include "marks.cuh"

constexpr int SWEPT = 4;  // A thread that visits many envs has so many in flight.

// `mask`, `breaks` and `ids` are [width], for the envs from `first_env`.
struct Add {
    IoColumns sources;
    const bool* mask;
    const char* breaks;
    i64* ids;
    i64 first_env, width;
    FlagFormat flag_format;
    Ring ring;
    Table table;
};

// Whether an env gets a row, and its cursors after the step.
struct Advanced {
    bool present;
    i64 head, tail;
};

// It is all zeros for an env from `stop` on. The loads are made even so, since a branch would keep them apart.
DEVICE Advanced advanced(const Add& call, i64 env, i64 stop) {
    const i64 known = lesser(env, stop - 1), row = known - call.first_env;
    const bool present = 0 <= row && row < call.width && (!call.mask || call.mask[row]);
    const i64 head = cursor(call.ring, HEAD, known) + present;
    const i64 tail = greater(cursor(call.ring, TAIL, known), head - call.ring.rows);
    return env < stop ? Advanced{present, head, tail} : Advanced{};
}

// Stands for the plan of the step, from row `first` on: each row's slot, or -1.
struct NextSlots {
    const Add& call;
    i64 first;

    __device__ NextSlots operator+(i64 rows) const { return {call, first + rows}; }
    __device__ i64 operator[](i64 at) const {
        const i64 row = first + at, env = call.first_env + row, head = cursor(call.ring, HEAD, env);
        return !call.mask || call.mask[row] ? slot_of(call.ring, env, head) : -1;
    }
};

DEVICE void mark_row(const Add& call, i64 env, i64 t) {
    const Ring& ring = call.ring;
    const FlagFormat& format = call.flag_format;
    const char* const flags[] = {address_of(call.sources, call.table, format.terminated_column),
                                 address_of(call.sources, call.table, format.truncated_column)};
    const i64 row = env - call.first_env, slot = slot_of(ring, env, t);
    const bool first = cursor(ring, NEXT_MARK, env) & FIRST;
    const int told = call.breaks ? call.breaks[row] : 0;
    const Ending ending = read_flags(ring, flags, format, row);
    ring.marks[slot] = new_mark(break_at(ring, told, first, 0), told, first, ending.terminated);
    cursor(ring, NEXT_MARK, env) = ending.ended * FIRST;
    if (ring.prioritized) ring.priorities[slot] = ring.float_state[LARGEST];
}

// Stores LIVE_SUM for the BLOCK envs from `start`, which will have `own` rows. The last block stores EVEN_ROWS.
DEVICE void count_rows(const Add& call, i64 start, i64 own) {
    const Ring& ring = call.ring;
    i64 before = 0, most = own;
    for (i64 swept = threadIdx.x; swept < start; swept += SWEPT * BLOCK) {
#pragma unroll
        for (int part = 0; part < SWEPT; ++part) {
            const Advanced earlier = advanced(call, swept + part * BLOCK, start);
            before += earlier.head - earlier.tail;
            most = greater(most, earlier.head - earlier.tail);
        }
    }
    if (start) before = scan<Sum>(before).total;
    const Scanned live = scan<Sum>(own);
    if (start + threadIdx.x < ring.envs) cursor(ring, LIVE_SUM, start + threadIdx.x) = before + live.before + own;
    if (start + BLOCK < ring.envs) return;
    most = scan<Max>(most).total;
    if (threadIdx.x == 0) ring.header[EVEN_ROWS] = before + live.total == most * ring.envs ? most : 0;
}

DEVICE void keep_books(const Add& call, i64 start) {
    const i64 env = start + threadIdx.x, row = env - call.first_env;
    const Advanced own = advanced(call, env, call.ring.envs);
    if (own.present) mark_row(call, env, own.head - 1);
    if (call.ids && 0 <= row && row < call.width)
        call.ids[row] = own.present ? (own.head - 1) * call.ring.envs + env : -1;
    count_rows(call, start, own.head - own.tail);
}

DEVICE void commit_cursors(const Add& call) {
    const i64 stop = call.first_env + call.width;
    for (i64 start = call.first_env; start < stop; start += SWEPT * BLOCK) {
        Advanced envs[SWEPT];
#pragma unroll
        for (int part = 0; part < SWEPT; ++part) envs[part] = advanced(call, start + part * BLOCK + threadIdx.x, stop);
        __syncthreads();  // The threads that have no env read the last one's cursors.
#pragma unroll
        for (int part = 0; part < SWEPT; ++part) {
            if (!envs[part].present) continue;
            cursor(call.ring, HEAD, start + part * BLOCK + threadIdx.x) = envs[part].head;
            cursor(call.ring, TAIL, start + part * BLOCK + threadIdx.x) = envs[part].tail;
        }
    }
}

// The first blocks do the bookkeeping of BLOCK of the ring's envs each, and the rest copy a tile.
COPY_KERNEL add(const Add call) {
    wait_for_previous_kernel();
    const i64 block = blockIdx.x, keepers = blocks_for(call.ring.envs);
    if (block < keepers) {
        keep_books(call, block * BLOCK);
    } else {
        const Tile tile = find_tile(block - keepers, call.sources, call.table, call.width);
        scatter_tile(tile, NextSlots{call, 0}, call.width, &call.ring);
    }
    if (is_last_to_arrive(call.ring.arrivals + WRITES)) commit_cursors(call);
}
