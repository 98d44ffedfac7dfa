// Compares stored rows with the ones before them, and counts the rows that jump and the rows that follow.
#include "block.cuh"
#include "differ.cuh"

typedef signed char signed_byte;

struct Link {
    signed_byte* votes;
    i64* link_cursors;
    i64 lanes;
    i64 block_rows, first_column, stop_column;  // The columns that it compares are all in this range.
    Ring ring;
    Table table;
};

// The lane's first t from `start` >= 0 on.
DEVICE i64 first_in_lane(i64 start, i64 lane, i64 lanes) { return start + (lane + lanes - start % lanes) % lanes; }

DEVICE int compare_stored(const Link& call, i64 env, i64 t, i64 slot, int member, int members) {
    int differs = 0;
    for (int index = call.first_column; index < call.stop_column; ++index) {
        const Column column = call.table.columns[index];
        if (!is_linked(column)) continue;
        const char* expected = stored_before(call.ring, call.table, index, env, t);
        if (runs_differ(column.store + slot * row_bytes(column), expected, row_bytes(column), member, members))
            differs |= column.successor == index ? ID_DIFFERS : OBS_DIFFERS;
    }
    return differs;
}

DEVICE void count(i64* counter, i64 own_change) {
    const i64 change = scan<Sum>(own_change).total;
    if (change && threadIdx.x == 0) atomicAdd((u64*)counter, (u64)change);
}

// A block has `block_rows` workers. Each has one lane of one env, and cursors of its own, so none waits for another.
// A worker first visits its rows up to the oldest live one, which lose their vote, and then its new rows.
KERNEL link(const Link call) {
    wait_for_previous_kernel();
    __shared__ int found[BLOCK];
    const Ring& ring = call.ring;
    const unsigned members = BLOCK / (unsigned)call.block_rows;
    const unsigned own = threadIdx.x / members, member = threadIdx.x % members;
    const i64 workers = ring.envs * call.lanes, worker = blockIdx.x * call.block_rows + own;
    const i64 env = worker % ring.envs, lane = worker / ring.envs % call.lanes;
    const bool valid = worker < workers, leads = valid && member == 0;
    const i64 head = valid ? cursor(ring, HEAD, env) : 0, tail = valid ? cursor(ring, TAIL, env) : 0;
    const i64 first_new = first_in_lane(valid ? call.link_cursors[workers + worker] : 0, lane, call.lanes);
    i64 t = first_in_lane(greater(valid ? call.link_cursors[worker] : 0, head - ring.rows), lane, call.lanes);
    i64 jumps = 0, follows = 0;
    for (;; t += call.lanes) {
        if (t > tail) t = greater(t, first_new);
        if (leads) found[own] = 0;
        if (!__syncthreads_or(t < head)) break;
        const i64 slot = slot_of(ring, env, t);
        i64 mark = tail < t && t < head ? ring.marks[slot] : FIRST;
        const bool compares = !(mark & (FIRST | COMPARED));
        if (const int differs = compares ? compare_stored(call, env, t, slot, member, members) : 0)
            atomicOr(found + own, differs);
        __syncthreads();
        if (!leads || t >= head) continue;
        if (found[own]) mark |= found[own] == OBS_DIFFERS ? FIRST | JUMP : FIRST;
        if (compares) ring.marks[slot] = mark | COMPARED;
        const int vote = mark & JUMP ? 1 : (mark & FIRST) - 1, earlier = call.votes[slot];
        jumps += (vote > 0) - (earlier > 0);
        follows += (vote < 0) - (earlier < 0);
        call.votes[slot] = vote;
    }
    if (leads) {
        call.link_cursors[worker] = tail;
        call.link_cursors[workers + worker] = head;
    }
    count(ring.header + JUMPS, jumps);
    count(ring.header + FOLLOWS, follows);
}
