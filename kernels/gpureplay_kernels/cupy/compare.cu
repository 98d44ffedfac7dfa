// Finds which rows of a write follow the one before, and which frames are new. Flags are not trusted to say so.
#include "differ.cuh"

struct Compare {
    IoColumns sources;
    const bool* mask;
    i64* scratch;
    i64 rows, first_env, width;
    i64 block_rows, first_column, stop_column;  // The columns that it compares are all in this range.
    Ring ring;
    Table table;
};

// A column's source, from the elements on that would begin at byte `at` if it had the stored dtype.
DEVICE Run source_at(const Compare& call, int index, i64 at) {
    const Encoding* encoding = encoding_of(call.sources, call.table, index);
    if (encoding) at <<= __ffs(encoding->given_bytes) - __ffs(encoding->stored_bytes);
    return {address_of(call.sources, call.table, index) + at, encoding};
}

// OBS_DIFFERS: the frame of obs is not the one that the env's previous row left in its place.
// NEXT_DIFFERS: the frame of next_obs is not the following frame of obs.
DEVICE int compare_frame(const Compare& call, i64 row, i64 previous, i64 frame, int member, int members) {
    const Ring& ring = call.ring;
    const i64 env = call.first_env + row % call.width, given = ring.stacked ? ring.stack : 1;
    const i64 due = cursor(ring, NEXT_MARK, env), position = cursor(ring, FRAME_HEAD, env) - ring.overlap + frame;
    int differs = 0;
    for (int index = call.first_column; index < call.stop_column; ++index) {
        const Column column = call.table.columns[index];
        if (column.lane != OBS_FRAMES) continue;
        const i64 bytes = column.width * column.word_bytes, at = (row * given + frame) * bytes;
        if (previous >= 0 || !(due & FIRST)) {
            const i64 left_at = ((previous + 1) * given - ring.overlap + frame) * bytes;
            Run expected = {nullptr, nullptr};
            if (previous >= 0) expected = source_at(call, column.successor, left_at);
            else expected.start = column.store + frame_slot(ring, env, position) * bytes;
            differs |= OBS_DIFFERS * runs_differ(source_at(call, index, at), expected, bytes, member, members);
        }
        if (ring.has_next && frame < given - 1) {
            const Run next_obs = source_at(call, column.successor, at);
            differs |= NEXT_DIFFERS * runs_differ(source_at(call, index, at + bytes), next_obs, bytes, member, members);
        }
    }
    return differs;
}

// OBS_DIFFERS: obs is not the previous row's next_obs. ID_DIFFERS: the episode id is not the previous row's.
DEVICE int compare_linked(const Compare& call, i64 row, i64 previous, int member, int members) {
    const Ring& ring = call.ring;
    const i64 env = call.first_env + row % call.width;
    if (previous < 0 && cursor(ring, NEXT_MARK, env) & FIRST) return 0;
    int differs = 0;
    for (int index = call.first_column; index < call.stop_column; ++index) {
        const Column column = call.table.columns[index];
        if (!is_linked(column)) continue;
        Run expected = {nullptr, nullptr};
        const i64 bytes = row_bytes(column);
        if (previous >= 0) expected = source_at(call, column.successor, previous * bytes);
        else expected.start = stored_before(ring, call.table, index, env, cursor(ring, HEAD, env));
        if (runs_differ(source_at(call, index, row * bytes), expected, bytes, member, members))
            differs |= column.successor == index ? ID_DIFFERS : OBS_DIFFERS;
    }
    return differs;
}

// A block takes one frame of `block_rows` rows, or their linked columns, and fills that DIFFERS lane of the plan.
COPY_KERNEL compare(const Compare call) {
    wait_for_previous_kernel();
    __shared__ int found[BLOCK];
    const Ring& ring = call.ring;
    const unsigned lanes = ring.overlap + ring.compares_early, members = BLOCK / (unsigned)call.block_rows;
    const unsigned own = threadIdx.x / members, member = threadIdx.x % members;
    const i64 lane = blockIdx.x % lanes, row = blockIdx.x / lanes * call.block_rows + own;
    found[threadIdx.x] = 0;
    __syncthreads();
    if (row < call.rows && (!call.mask || call.mask[row])) {
        i64 previous = row - call.width;  // This is the env's row before it in the write, if it is not negative.
        while (call.mask && previous >= 0 && !call.mask[previous]) previous -= call.width;
        const int differs = lane < ring.overlap ? compare_frame(call, row, previous, lane, member, members)
                                                : compare_linked(call, row, previous, member, members);
        if (differs) atomicOr(found + own, differs);
    }
    __syncthreads();
    i64* plan = call.scratch + call.width * STAGED_WORDS + PLAN_GAP;
    if (row < call.rows && member == 0) plan[(DIFFERS + lane) * call.rows + row] = found[own];
}
