// Sets masses, and repairs the tree above them.
//
// A repair has phases, each of which needs the whole of the one before. For a small batch one block runs
// them all, between barriers; for a large one each is a launch.
#include "tree.cuh"

DEVICE i64 first_index() { return (i64)blockIdx.x * BLOCK + threadIdx.x; }
DEVICE i64 index_step() { return (i64)gridDim.x * BLOCK; }

// Folds the children of each thread's `parent`, if that is not -1. A team first loads for all its members,
// so that the loads overlap, and then trades halves until each member holds its own result. The order of
// the additions is the same for every member.
template <class Op>
DEVICE double fold_children(const double* children, i64 parent) {
    double folded[TEAM];
#pragma unroll
    for (int member = 0; member < TEAM; ++member) {
        const i64 group = __shfl_sync(WHOLE_WARP, parent, member, TEAM);
        folded[member] = fold<Op>(share_of(children, greater(group, 0)));
    }
#pragma unroll
    for (int half = TEAM / 2; half > 0; half /= 2) {
        const bool upper = team_member() & half;
#pragma unroll
        for (int low = 0; low < half; ++low) {
            const double kept = upper ? folded[low + half] : folded[low];
            const double given = upper ? folded[low] : folded[low + half];
            folded[low] = Op::of(kept, __shfl_xor_sync(WHOLE_WARP, given, half));
        }
    }
    return folded[0];
}

// Recomputes the ancestors of slots[count] at heights [lowest, stop) from their children.
// Entries that share a parent store the same value to it, so their order does not matter.
DEVICE void repair_levels(const Ring& ring, const i64* slots, i64 count, int lowest, int stop) {
    i64 children = ring.leaves_at;
    for (int height = 1; height < stop; ++height) {
        const i64 parents = children - level_size(ring, height);
        __syncthreads();
        for (i64 index = first_index(); height >= lowest && index - threadIdx.x < count; index += index_step()) {
            i64 parent = index < count ? slots[index] >> height * FAN_BITS : -1;
            if (index > 0 && index < count && parent == slots[index - 1] >> height * FAN_BITS) parent = -1;
            if (!__ballot_sync(WHOLE_WARP, parent >= 0)) continue;
            const double total = fold_children<Total>(ring.tree + children, parent);
            if (parent >= 0) ring.tree[parents + parent] = total;
            if (!ring.has_min_tree) continue;
            const double least = fold_children<Least>(ring.min_tree + children, parent);
            if (parent >= 0) ring.min_tree[parents + parent] = least;
        }
        children = parents;
    }
}

DEVICE double mass_of(const Ring& ring, float priority) {
    const double base = priority + ring.float_state[EPS];
    if (base == 0) return 0;
    return exp2(fmin(fmax(ring.float_state[ALPHA] * log2(base), -MAX_LOG2_MASS), MAX_LOG2_MASS));
}

DEVICE void set_leaf(const Ring& ring, i64 slot, double mass) {
    ring.tree[ring.leaves_at + slot] = mass;
    if (ring.has_min_tree) ring.min_tree[ring.leaves_at + slot] = mass;
}

DEVICE void claim(const Ring& ring, i64 slot, i64 index) {
    if (slot >= 0) atomicMax(ring.last_writer + slot, (unsigned)index + 1);
}

// Whether the claim stood. If so it is withdrawn: a loser sees the winner's stamp or 0, and never its own.
DEVICE bool came_last(const Ring& ring, i64 slot, i64 index) {
    const unsigned stamp = index + 1;
    return slot >= 0 && atomicCAS(ring.last_writer + slot, stamp, 0u) == stamp;
}

struct SetPriorities {
    const i64* ids;
    const float* priorities;
    i64* slots;
    i64 count;
    i64 claims, settles, repairs;
    Ring ring;
};

// Sets the priority and mass of each of ids[count], and leaves their slots in the scratch `slots`.
KERNEL set_priorities(const SetPriorities call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    for (i64 index = first_index(); call.claims && index < call.count; index += index_step()) {
        const bool finite = is_finite(fabsf(call.priorities[index]));
        const i64 found = slot_of_id(ring, call.ids[index]), slot = finite ? found : -1;
        if (!finite) record_fault(ring, BAD_PRIORITY);
        call.slots[index] = slot;
        claim(ring, slot, index);
    }
    __syncthreads();
    for (i64 index = first_index(); call.settles && index < call.count; index += index_step()) {
        const i64 slot = call.slots[index];
        const float priority = fabsf(call.priorities[index]);
        if (!came_last(ring, slot, index)) continue;
        ring.priorities[slot] = priority;
        const bool waits = ring.has_horizon && !is_drawable(ring, call.ids[index]);
        set_leaf(ring, slot, waits ? 0 : mass_of(ring, priority));
        record_largest(ring, priority);
    }
    if (call.repairs) repair_levels(ring, call.slots, call.count, 1, ring.depth);
}

struct Refresh {
    i64* slots;
    i64 count, newest, first_env, width;
    i64 repairs;
    Ring ring;
};

// Recomputes the masses of each env's `newest` rows, and of the rows that left it just before its tail.
// The `width` envs from `first_env` have count / width candidates each,
// all in distinct slots. Those that changed go into `slots`.
KERNEL refresh(const Refresh call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    for (i64 index = first_index(); index < call.count; index += index_step()) {
        const i64 back = index / call.width, env = call.first_env + index - back * call.width;
        const i64 head = cursor(ring, HEAD, env), tail = cursor(ring, TAIL, env);
        const bool recent = back < call.newest;
        const i64 t = (recent ? head - back : tail - (back - call.newest)) - 1;
        i64 changed = -1;
        if (t >= (recent ? tail : greater(head - ring.rows, 0))) {
            const i64 slot = slot_of(ring, env, t);
            const double before = ring.tree[ring.leaves_at + slot];
            double mass = drawable(ring, env, t);
            if (mass && ring.prioritized) mass = mass_of(ring, ring.priorities[slot]);
            if (mass != before) {
                set_leaf(ring, slot, mass);
                changed = slot;
            }
        }
        call.slots[index] = changed;
    }
    if (call.repairs) repair_levels(ring, call.slots, call.count, 1, ring.depth);
}

struct Repair {
    const i64* slots;
    i64 count, lowest, stop;
    Ring ring;
};

// Heights [lowest, stop) above slots[count]. Several heights need a launch of one block.
KERNEL repair(const Repair call) {
    wait_for_previous_kernel();
    repair_levels(call.ring, call.slots, call.count, call.lowest, call.stop);
}

struct KeepLast {
    i64* slots;
    i64 count;
    i64 claims;
    Ring ring;
};

// A launch that claims and one that does not turn all but the last duplicate in slots[count] into -1.
KERNEL keep_last(const KeepLast call) {
    wait_for_previous_kernel();
    const i64 index = first_index();
    if (index >= call.count) return;
    if (call.claims) claim(call.ring, call.slots[index], index);
    else if (!came_last(call.ring, call.slots[index], index)) call.slots[index] = -1;
}

struct Find {
    const i64* ids;
    i64* slots;
    i64 count, only_drawable;
    Ring ring;
};

// slots[i] is the slot of ids[i], or -1.
KERNEL find(const Find call) {
    wait_for_previous_kernel();
    const i64 index = first_index();
    if (index >= call.count) return;
    const bool waits = call.only_drawable && call.ring.has_horizon && !is_drawable(call.ring, call.ids[index]);
    call.slots[index] = waits ? -1 : slot_of_id(call.ring, call.ids[index]);
}
