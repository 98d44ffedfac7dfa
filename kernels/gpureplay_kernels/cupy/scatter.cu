// Commits a write in one launch: every field, each row's bookkeeping, and the cursors.
#include "copy.cuh"
#include "tally.cuh"
#include "tree.cuh"

struct Scatter {
    IoColumns sources;
    const float* priorities;
    i64* scratch;
    i64 rows, plan_at;
    Ring ring;
    Table table;
};

// For the BLOCK envs from `start`. The last such block also sums up the ring.
DEVICE void commit_cursors(const Scatter& call, i64 start) {
    const Ring& ring = call.ring;
    const i64 envs = ring.envs, env = start + threadIdx.x;
    Tally own = {}, earlier = {};
    if (env < envs) {
        const i64* staged = call.scratch + env;
        const i64 head = staged[HEAD * envs], tail = staged[TAIL * envs];
        const i64 frame_head = staged[FRAME_HEAD * envs], next_mark = staged[NEXT_MARK * envs];
        own = tally_of(ring, env, head, tail);
        cursor(ring, HEAD, env) = head;
        cursor(ring, TAIL, env) = tail;
        cursor(ring, FRAME_HEAD, env) = frame_head;
        cursor(ring, NEXT_MARK, env) = next_mark;
    }
    const i64 bands = call.rows == envs ? start / BLOCK : start / PLACED_ENVS;
    for (i64 band = threadIdx.x; band < bands; band += BLOCK) {
        const Tally tally = tallies(ring, call.scratch)[band];
        earlier = {earlier.live + tally.live, greater(earlier.most, tally.most), earlier.lost + tally.lost};
    }
    const i64 live_before = start ? scan<Sum>(earlier.live).total : 0;
    const Scanned live = scan<Sum>(own.live);
    if (env < envs) cursor(ring, LIVE_SUM, env) = live_before + live.before + own.live;
    if (start + BLOCK < envs) return;

    const i64 most = scan<Max>(greater(earlier.most, own.most)).total;
    const i64 lost = ring.stack ? scan<Sum>(earlier.lost + own.lost).total : 0;
    if (threadIdx.x) return;
    ring.header[EVEN_ROWS] = live_before + live.total == most * envs ? most : 0;
    if (10 * lost >= envs * ring.rows && !ring.header[WARNED_OF_SPARE]) {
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
    const i64* plan = call.scratch + call.plan_at;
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
    const i64 block = blockIdx.x, env_blocks = blocks_for(call.ring.envs), keepers = env_blocks + blocks_for(call.rows);
    if (block >= keepers) {
        const Tile tile = find_tile(block - keepers, call.sources, call.table, call.rows);
        scatter_tile(tile, call.scratch + call.plan_at, call.rows, &call.ring);
    } else if (block >= env_blocks) {
        commit_rows(call, (block - env_blocks) * BLOCK);
    } else {
        commit_cursors(call, block * BLOCK);
    }
}
