// Commits a write in one launch: every field, each row's bookkeeping, and the cursors.
#include "copy.cuh"
#include "tally.cuh"
#include "tree.cuh"

struct Scatter {
    IoColumns sources;
    const float* priorities;
    i64* scratch;
    i64 rows, first_env, width;
    Ring ring;
    Table table;
};

DEVICE const i64* plan_of(const Scatter& call) { return call.scratch + call.width * STAGED_WORDS + PLAN_GAP; }

// For a block of the envs that are written. The last also sums them up.
// Blocks beyond that are of the envs that follow, whose LIVE_SUM grows by as much as that of the last.
DEVICE void commit_cursors(const Scatter& call, i64 block) {
    const Ring& ring = call.ring;
    const i64 width = call.width, last_block = (width - 1) / BLOCK, start = lesser(block, last_block) * BLOCK;
    const i64 column = start + threadIdx.x, env = call.first_env + column;
    const bool commits = column < width && block <= last_block;
    Tally own = {}, earlier = {};
    if (column < width) {
        const i64* staged = call.scratch + column;
        const i64 head = staged[HEAD * width], tail = staged[TAIL * width];
        const i64 frame_head = staged[FRAME_HEAD * width], next_mark = staged[NEXT_MARK * width];
        own = tally_of(ring, env, head, tail);
        if (commits) {
            cursor(ring, HEAD, env) = head;
            cursor(ring, TAIL, env) = tail;
            cursor(ring, FRAME_HEAD, env) = frame_head;
            cursor(ring, NEXT_MARK, env) = next_mark;
        }
    }
    const i64 bands = call.rows == width ? start / BLOCK : start / PLACED_ENVS;
    for (i64 band = threadIdx.x; band < bands; band += BLOCK) {
        const Tally tally = tallies(call.scratch, width)[band];
        earlier = {earlier.live + tally.live, greater(earlier.most, tally.most), earlier.lost + tally.lost};
    }
    i64 live_before = start ? scan<Sum>(earlier.live).total : 0;
    if (call.first_env) live_before += cursor(ring, LIVE_SUM, call.first_env - 1);
    const Scanned live = scan<Sum>(own.live);
    if (commits) cursor(ring, LIVE_SUM, env) = live_before + live.before + own.live;
    const i64 following = call.first_env + width + (block - last_block - 1) * BLOCK + threadIdx.x;
    if (block > last_block && following < ring.envs)
        cursor(ring, LIVE_SUM, following) += live_before + live.total - plan_of(call)[-2];
    if (block != last_block) return;

    const i64 most = scan<Max>(greater(earlier.most, own.most)).total;
    const i64 lost = ring.stack ? scan<Sum>(earlier.lost + own.lost).total : 0;
    if (threadIdx.x) return;
    ring.header[EVEN_ROWS] = width == ring.envs && live_before + live.total == most * width ? most : 0;
    if (10 * lost >= width * ring.rows && !ring.header[WARNED_OF_SPARE]) {
        ring.header[WARNED_OF_SPARE] = 1;
        record_fault(ring, FRAMES_SHORT);
    }
}

// For each row of the block at `start`, the largest priority of this write before it.
DEVICE float largest_before(const float* priorities, const i64* plan, i64 start, float own) {
    i64 earlier = 0;
    for (i64 row = threadIdx.x; row < start; row += BLOCK) {
        const float given = fabsf(priorities[row]);
        if (plan[row] >= 0 && is_finite(given)) earlier = greater(earlier, __float_as_uint(given));
    }
    earlier = scan<Max>(earlier).total;
    return __uint_as_float(greater(earlier, scan<Max>(__float_as_uint(own)).before));
}

DEVICE void commit_rows(const Scatter& call, i64 start) {
    const Ring& ring = call.ring;
    const i64* plan = plan_of(call);
    const i64 rows = call.rows, row = start + threadIdx.x, slot = row < rows ? plan[row] : -1;
    const bool present = slot >= 0;
    if (present) ring.marks[slot] = plan[MARK * rows + row];
    if (present && ring.stack) {
        ring.stacks[2 * slot] = plan[OBS_AT * rows + row];
        ring.stacks[2 * slot + 1] = plan[NEXT_AT * rows + row];
    }
    if (!ring.prioritized) return;
    float priority = __longlong_as_double(plan[-1]);
    if (call.priorities) {
        const float given = present ? fabsf(call.priorities[row]) : 0;
        const bool finite = is_finite(given);
        if (__syncthreads_or(!finite)) {
            priority = fmaxf(priority, largest_before(call.priorities, plan, start, finite ? given : 0));
            if (threadIdx.x == 0) record_fault(ring, BAD_PRIORITY);
        }
        if (finite) record_largest(ring, priority = given);
    }
    if (present) ring.priorities[slot] = priority;
}

// The first blocks commit BLOCK envs' cursors each, the next ones BLOCK rows' bookkeeping, and the rest copy a tile.
COPY_KERNEL scatter(const Scatter call) {
    wait_for_previous_kernel();
    const i64 env_blocks = blocks_for(call.width) + blocks_for(call.ring.envs - call.first_env - call.width);
    const i64 block = blockIdx.x, keepers = env_blocks + blocks_for(call.rows);
    if (block >= keepers) {
        const Tile tile = find_tile(block - keepers, call.sources, call.table, call.rows);
        scatter_tile(tile, plan_of(call), call.rows, &call.ring);
    } else if (block >= env_blocks) {
        commit_rows(call, (block - env_blocks) * BLOCK);
    } else {
        commit_cursors(call, block);
    }
}
