// Decides where a write's rows and frames go. It changes only the fault word: the scatter commits its plan.
#include "block.cuh"
#include "marks.cuh"
#include "tally.cuh"

// The flags, `mask`, `breaks` and `ids` are [steps, width], for the envs from `first_env`.
struct Place {
    const char* flags[2];  // terminated and truncated
    const bool* mask;
    const char* breaks;
    i64* ids;
    i64* scratch;
    i64 steps, share, first_env, width;
    i64 step_block, env_block;
    FlagFormat flag_format;
    Ring ring;
};

// All that `compare` has found for a row.
DEVICE i64 differences(const Place& call, const i64* lanes) {
    i64 differs = 0;
    for (i64 lane = 0; lane < call.ring.overlap + call.ring.compares_early; ++lane)
        differs |= lanes[(DIFFERS + lane) * call.steps * call.width];
    return differs;
}

// Positions a row's stacks, and advances `frame_head` past the tile.
DEVICE void plan_frames(const Place& call, i64* lanes, bool present, bool first, i64 differs, i64& frame_head) {
    const Ring& ring = call.ring;
    const i64 rows = call.steps * call.width;
    const bool fresh = first || differs & OBS_DIFFERS;
    const i64 from_obs = fresh ? ring.stack : !ring.has_next;
    const i64 from_next = differs & NEXT_DIFFERS ? ring.stack : ring.has_next;
    const Scanned appended = scan<Sum>(present ? from_obs + from_next : 0, call.env_block);
    if (present) {
        const i64 obs_at = frame_head + appended.before + from_obs - ring.stack;
        lanes[OBS_AT * rows] = obs_at;
        lanes[NEXT_AT * rows] = obs_at + from_next;
        lanes[OBS_APPENDED * rows] = from_obs;
    }
    frame_head += appended.total;
}

// The first stored row in [low, high) whose frames all survive, else high. Positions only grow with t.
DEVICE i64 first_intact(const Ring& ring, i64 env, i64 low, i64 high, i64 oldest_frame) {
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (ring.stacks[2 * slot_of(ring, env, middle)] < oldest_frame) low = middle + 1;
        else high = middle;
    }
    return low;
}

// Leaves out of the plan the frames that this very write overwrites, and counts the new rows that lose one.
// A thread revisits only the rows that it planned.
DEVICE i64 settle_frames(const Place& call, i64* plan, i64 env, i64 own_step, i64 oldest_frame) {
    const Ring& ring = call.ring;
    const i64 rows = call.steps * call.width, reach = ring.stack - oldest_frame;
    i64 lost = 0;
    for (i64 step = own_step; step < call.steps; step += call.step_block) {
        i64* lanes = plan + step * call.width + (env - call.first_env);
        const bool present = lanes[FIRST_ROW * rows] >= 0;
        const i64 obs_at = present ? lanes[OBS_AT * rows] : 0, next_at = present ? lanes[NEXT_AT * rows] : 0;
        lanes[OBS_WRITTEN * rows] = present ? lesser(lanes[OBS_APPENDED * rows], obs_at + reach) : 0;
        lanes[NEXT_WRITTEN * rows] = lesser(next_at - obs_at, next_at + reach);
        lanes[OBS_FRAMES * rows] = frame_slot(ring, env, obs_at);
        lanes[NEXT_FRAMES * rows] = frame_slot(ring, env, next_at);
        lost += present && obs_at < oldest_frame;
    }
    return lost;
}

// A block takes `share` steps of `env_block` envs, a tile of `step_block` steps at a time, with a thread for
// each row. With a mask, frames or counted steps a row depends on all before it, and `share` must be all the steps.
KERNEL place(const Place call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const int across = call.env_block, own_step = threadIdx.x / across;
    const unsigned env_blocks = (call.width + across - 1) / across, band = blockIdx.x % env_blocks;
    const i64 width = call.width, rows = call.steps * width, column = (i64)band * across + threadIdx.x % across;
    const i64 envs = ring.envs, env = call.first_env + column, last_env = call.first_env + width - 1;
    const i64 start = blockIdx.x / env_blocks * call.share, stop = lesser(start + call.share, call.steps);
    const bool is_env = column < width, counts_steps = ring.short_spans != ALWAYS;
    i64* plan = call.scratch + width * STAGED_WORDS + PLAN_GAP;
    if (last_env + 1 < envs && blockIdx.x == 0 && threadIdx.x == 0) plan[-2] = cursor(ring, LIVE_SUM, last_env);
    if (ring.prioritized && blockIdx.x == 0 && threadIdx.x == 0) plan[-1] = __double_as_longlong(ring.float_state[LARGEST]);

    const i64 known = is_env ? env : call.first_env;
    const i64 old_head = cursor(ring, HEAD, known), due = cursor(ring, NEXT_MARK, known);
    i64 head = old_head + start, tail = cursor(ring, TAIL, known), frame_head = cursor(ring, FRAME_HEAD, known);
    const i64 above = (start - 1) * width + (known - call.first_env);
    const bool opens = start ? read_flags(ring, call.flags, call.flag_format, above).ended : due & FIRST;
    i64 begins = opens ? head : -1;               // the latest t known to begin an episode
    i64 origin = old_head - (due >> STEP_SHIFT);  // the latest t whose step is 0
    for (i64 top = start; top < stop; top += call.step_block) {
        const i64 row = (top + own_step) * width + column;
        const bool valid = is_env && top + own_step < stop, present = valid && (!call.mask || call.mask[row]);
        const Ending ending = present ? read_flags(ring, call.flags, call.flag_format, row) : Ending{};
        Scanned taken = {own_step, lesser(call.step_block, stop - top)};
        if (call.mask) taken = scan<Sum>(present, across);
        const i64 t = head + taken.before;
        const Scanned ends = scan<Max>(ending.ended ? t + 1 : -1, across);
        const bool first = t == greater(begins, ends.before);
        const i64 differs = present ? differences(call, plan + row) : 0;
        const int told = present && call.breaks ? call.breaks[row] : 0;
        const int breaks = present ? break_at(ring, told, first, differs) : 0;
        if (ring.stack) plan_frames(call, plan + row, present, first || breaks, differs, frame_head);
        i64 mark = new_mark(breaks, told, first, ending.terminated);
        if (counts_steps) {
            const bool restarts = breaks || (present && first && ring.boundary != CROSS);
            const Scanned origins = scan<Max>(restarts ? t : -1, across);
            if (!restarts) mark += (t - greater(origin, origins.before)) << STEP_SHIFT;
            origin = greater(origin, origins.total);
        }
        if (valid) {
            plan[row] = present ? slot_of(ring, env, t) : -1;
            plan[MARK * rows + row] = mark;
            if (call.ids) call.ids[row] = present ? t * envs + env : -1;
        }
        begins = greater(begins, ends.total);
        head += taken.total;
    }
    if (stop < call.steps) return;

    const bool stages = is_env && own_step == 0;
    tail = greater(tail, head - ring.rows);
    if (ring.stack) {
        const i64 oldest_frame = frame_head - ring.frame_length;
        // A new row appends at most two stacks, and each frame evicts at most one row.
        const i64 bound = lesser(old_head, tail + 2 * ring.stack * (head - old_head));
        if (stages) tail = first_intact(ring, env, tail, bound, oldest_frame);
        tail += scan<Sum>(is_env ? settle_frames(call, plan, env, own_step, oldest_frame) : 0, across).total;
    }
    if (stages) {
        const bool counts_on = counts_steps && (begins != head || ring.boundary == CROSS);
        const i64 next_mark = (begins == head) * FIRST + (counts_on ? (head - origin) << STEP_SHIFT : 0);
        call.scratch[HEAD * width + column] = head;
        call.scratch[TAIL * width + column] = tail;
        call.scratch[FRAME_HEAD * width + column] = frame_head;
        call.scratch[NEXT_MARK * width + column] = next_mark;
    }
    if (width > BLOCK) {
        const Tally own = stages ? tally_of(ring, env, head, tail) : Tally{};
        const i64 lost = ring.stack ? scan<Sum>(own.lost).total : 0;
        const Tally all = {scan<Sum>(own.live).total, scan<Max>(own.most).total, lost};
        if (threadIdx.x == 0) tallies(call.scratch, width)[band] = all;
    }
}
