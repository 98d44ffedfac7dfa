// Finds which frames of a write are new, since flags are not trusted to say so.
#include "copy.cuh"
#include "rows.cuh"

struct Compare {
    IoColumns sources;
    const bool* mask;
    i64* scratch;
    i64 rows, first_env, width;
    i64 block_rows, first_column, stop_column;  // the OBS_FRAMES columns are all in this range
    Ring ring;
    Table table;
};

DEVICE u64 difference(u64 left, u64 right) { return left ^ right; }
DEVICE u64 difference(Bytes16 left, Bytes16 right) { return (left.low ^ right.low) | (left.high ^ right.high); }

template <class Word>
DEVICE bool words_differ(const char* left, const char* right, i64 bytes, int member, int members) {
    u64 found = 0;
#pragma unroll 2
    for (i64 at = member * sizeof(Word); at < bytes; at += members * sizeof(Word))
        found |= difference(word_at<Word>(left + at), word_at<Word>(right + at));
    return found != 0;
}

// Looks at one of `members` threads' share of two frames.
DEVICE bool frames_differ(const char* left, const char* right, i64 bytes, int member, int members) {
    const u64 alignment = (u64)left | (u64)right | bytes;
    if (alignment % 16 == 0) return words_differ<Bytes16>(left, right, bytes, member, members);
    if (alignment % 4 == 0) return words_differ<unsigned>(left, right, bytes, member, members);
    return words_differ<unsigned char>(left, right, bytes, member, members);
}

// OBS_DIFFERS: the frame of obs is not the one that the env's previous row left in its place.
// NEXT_DIFFERS: the frame of next_obs is not the following frame of obs.
DEVICE int compare_frame(const Compare& call, i64 row, i64 frame, int member, int members) {
    const Ring& ring = call.ring;
    const i64 env = call.first_env + row % call.width, given = ring.stacked ? ring.stack : 1;
    i64 previous = row - call.width;
    while (call.mask && previous >= 0 && !call.mask[previous]) previous -= call.width;
    const i64 due = cursor(ring, NEXT_MARK, env), position = cursor(ring, FRAME_HEAD, env) - ring.overlap + frame;
    int differs = 0;
    for (int index = call.first_column; index < call.stop_column; ++index) {
        const Column column = call.table.columns[index];
        if (column.lane != OBS_FRAMES) continue;
        const i64 bytes = column.width * column.word_bytes, at = (row * given + frame) * bytes;
        const char* obs = address_of(call.sources, call.table, index) + at;
        const char* successors = address_of(call.sources, call.table, column.successor);
        if (previous >= 0 || !(due & FIRST)) {
            const char* expected = previous >= 0 ? successors + ((previous + 1) * given - ring.overlap + frame) * bytes
                                                 : column.store + frame_slot(ring, env, position) * bytes;
            differs |= OBS_DIFFERS * frames_differ(obs, expected, bytes, member, members);
        }
        if (ring.has_next && frame < given - 1)
            differs |= NEXT_DIFFERS * frames_differ(obs + bytes, successors + at, bytes, member, members);
    }
    return differs;
}

// A block takes one frame of `block_rows` rows, and fills that frame's DIFFERS lane of the plan.
COPY_KERNEL compare(const Compare call) {
    wait_for_previous_kernel();
    __shared__ int found[BLOCK];
    const Ring& ring = call.ring;
    const unsigned overlap = ring.overlap, members = BLOCK / (unsigned)call.block_rows;
    const unsigned own = threadIdx.x / members, member = threadIdx.x % members;
    const i64 frame = blockIdx.x % overlap, row = blockIdx.x / overlap * call.block_rows + own;
    found[threadIdx.x] = 0;
    __syncthreads();
    if (row < call.rows && (!call.mask || call.mask[row])) {
        const int differs = compare_frame(call, row, frame, member, members);
        if (differs) atomicOr(found + own, differs);
    }
    __syncthreads();
    i64* plan = call.scratch + call.width * STAGED_WORDS + PLAN_GAP;
    if (row < call.rows && member == 0) plan[(DIFFERS + frame) * call.rows + row] = found[own];
}
