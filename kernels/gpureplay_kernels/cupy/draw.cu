// The first launch of a read: picks rows, and resolves them into a plan.
#include "copy.cuh"
#include "draw.cuh"
#include "offsets.cuh"

struct Draw {
    IoColumns returns;  // Each is [count, width] for the n-step sums of a summand, or null to leave that one out.
    i64 *ids, *steps;   // With AMONG, `ids` is already filled, unless it ends with -1.
    float* weights;
    bool* mask;
    void* discounts_or_first;     // the `first` of windows, or the discounts of rows, or null without gamma
    i64* source_out;              // It is null, or else receives `source` for every entry.
    bool* validity;               // This and `offsets` are null for a read without offsets.
    const int* offsets;
    i64* given;                   // the ids of a GET, or the list of episodes
    const void* gamma;
    i64* plan;
    i64 count, source, band_bits, n_step, gamma_bits, time_major;
    const float* step_discounts;
    const Summand* summands;
    char* const* pointed;  // These are the addresses of the `returns` beyond CARRIED.
    i64 mode, distinct, summand_count;
    Ring ring;
};

DEVICE char* returns_of(const Draw& call, int at) {
    return at < CARRIED ? call.returns.carried[at] : call.pointed[at - CARRIED];
}

// `first` and `last` are slots, or both -1.
DEVICE void plan_row(const Draw& call, i64 row, i64 env, i64 first, i64 last) {
    const Ring& ring = call.ring;
    const i64 rows = call.count * ring.length;
    i64* lanes = call.plan + row;
    if (ring.stack) {
        const i64 obs_at = first < 0 ? 0 : ring.stacks[2 * first], next_at = first < 0 ? 0 : ring.stacks[2 * last + 1];
        lanes[OBS_FRAMES * rows] = first < 0 ? -1 : frame_slot(ring, env, obs_at);
        lanes[NEXT_FRAMES * rows] = first < 0 ? -1 : frame_slot(ring, env, next_at);
    }
    lanes[FIRST_ROW * rows] = first;
    lanes[LAST_ROW * rows] = last;
    call.mask[row] = first >= 0;
}

// Returns the steps taken, to member 0 of the entry's threads.
DEVICE i64 plan_transition(const Draw& call, i64 index, const Row& row, int member, int members) {
    const i64 first = row.real ? slot_of(call.ring, row.env, row.t) : -1;
    const Walk walk = store_returns(call, index, row, first, member, members);
    if (member == 0) plan_row(call, index, row.env, first, walk.last);
    return walk.steps;
}

// A team shares out the window's steps. Returns how many of this member's are real.
DEVICE i64 plan_window(const Draw& call, i64 index, const Row& row) {
    const Ring& ring = call.ring;
    const i64 reach = row.real ? lesser(cursor(ring, HEAD, row.env) - row.t, ring.length) : 0;
    const i64 base = row.env * ring.rows, phase = row.real ? row.t % ring.rows : 0;
    const i64 step = ring.marks[base + phase] >> STEP_SHIFT;
    i64 length = 0;
    for (i64 offset = team_member(); offset < ring.length; offset += TEAM) {
        const i64 slot = base + phase + offset - (phase + offset < ring.rows ? 0 : ring.rows);
        const i64 mark = offset < reach ? ring.marks[slot] : -1;
        const i64 at = call.time_major ? offset * call.count + index : index * ring.length + offset;
        const bool joined = mark >> STEP_SHIFT == step + offset;
        plan_row(call, at, row.env, joined ? slot : -1, joined ? slot : -1);
        ((bool*)call.discounts_or_first)[at] = joined && mark & FIRST;
        length += joined;
    }
    return length;
}

// Leaves for the gather each entry's mass, and the least that this block knows of.
DEVICE void note_masses(const Draw& call, double* masses, i64 index, bool leads, double mass) {
    if (leads) masses[index] = mass;
    if (call.ring.has_min_tree) mass = call.ring.min_tree[threadIdx.x % FAN];
    const i64 least = scan<Min>(mass > 0 ? __double_as_longlong(mass) : Min::NONE).total;
    if (threadIdx.x == 0) masses[call.count + blockIdx.x] = __longlong_as_double(least);
}

// Fills the attributes and the plan of `count` entries. A team takes an entry with a tree or offsets, and else a thread.
KERNEL draw(const Draw call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const bool teams = ring.has_tree || call.offsets;
    const int members = teams ? TEAM : 1, member = teams ? team_member() : 0;
    const i64 thread = (i64)blockIdx.x * BLOCK + threadIdx.x, own = teams ? thread / TEAM : thread;
    // Threads past the end repeat the last entry and store nothing, so that warps stay whole.
    const i64 index = lesser(own, call.count - 1), draws = ring.header[DRAWS];
    const bool valid = own < call.count, leads = valid && member == 0;
    const u64 key = random_key(ring, draws);
    i64* after_plan = call.plan + call.count * READ_LANES * ring.length;
    Row row;
    i64 id;
    if (call.mode == DRAW && ring.has_tree) {
        double mass = 0;
        row = choose_by_mass(ring, key, index, call.count, call.distinct, mass);
        id = id_of(ring, row);
        if (ring.prioritized) note_masses(call, (double*)after_plan + 1, index, leads, mass);
    } else {
        row = choose_without_tree(call, key, index, id);
    }
    if (thread == 0) {
        if (call.mode == GET) *after_plan = draws;
        else count_draw(ring, after_plan, draws, row.real);
    }

    i64 taken = 0;
    if (ring.boundary != NO_WINDOWS) taken = team_sum(valid ? plan_window(call, index, row) : 0);
    else if (valid) taken = plan_transition(call, index, row, member, members);
    if (call.offsets) plan_offsets(call, index, valid, row, taken);
    if (leads) store_entry(call, index, id, taken, row.real);
}

struct FoldMinima {
    i64* plan;
    i64 minima_at, count;
};

// Leaves the least of the draw's `count` minima among the first MOST_MINIMA. A thread folds into one of those.
KERNEL fold_minima(const FoldMinima call) {
    wait_for_previous_kernel();
    i64* minima = call.plan + call.minima_at;
    const i64 own = (i64)blockIdx.x * BLOCK + threadIdx.x;
    i64 least = Min::NONE;
    for (i64 at = own; at < call.count; at += MOST_MINIMA) least = lesser(least, minima[at]);
    minima[own] = least;
}
