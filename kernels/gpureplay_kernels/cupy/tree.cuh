// The tree of masses, and the priorities that set them. A team reads a group of siblings in one go.
#pragma once

#include "block.cuh"
#include "rows.cuh"

constexpr int FAN = 1 << FAN_BITS, SHARE = FAN / TEAM;

struct alignas(16) Siblings {  // a team member's share of a group
    double mass[SHARE];
};

DEVICE Siblings share_of(const double* level, i64 group) {
    return ((const Siblings*)level)[group * TEAM + team_member()];
}

DEVICE i64 level_size(const Ring& ring, int height) {
    return (((ring.envs * ring.rows - 1) >> (height + 1) * FAN_BITS) + 1) << FAN_BITS;
}

struct Total {
    DEVICE double of(double left, double right) { return left + right; }
};

struct Least {  // that is positive, or 0
    DEVICE double of(double left, double right) { return left == 0 || (right > 0 && right < left) ? right : left; }
};

template <class Op>
DEVICE double fold(const Siblings& share) {
    static_assert(SHARE == 4, "");
    return Op::of(Op::of(share.mass[0], share.mass[1]), Op::of(share.mass[2], share.mass[3]));
}

// The slot whose mass covers a team's target. A level is one prefix sum over the siblings.
DEVICE i64 search(const Ring& ring, double target) {
    const double* level = ring.tree;
    i64 node = 0;
    for (int height = ring.depth - 1; height >= 0; --height) {
        const Siblings share = share_of(level, node);
        double prefix = fold<Total>(share);
        for (int distance = 1; distance < TEAM; distance *= 2) {
            const double earlier = __shfl_up_sync(WHOLE_WARP, prefix, distance, TEAM);
            if (team_member() >= distance) prefix += earlier;
        }
        prefix = __shfl_up_sync(WHOLE_WARP, prefix, 1, TEAM);
        if (team_member() == 0) prefix = 0;
        // Whatever the rounding, land on mass: the first that passes the target, or else the last.
        int child = -1;
        bool passes = false;
        double passed = 0;
#pragma unroll
        for (int sibling = 0; sibling < SHARE; ++sibling) {
            if (passes || share.mass[sibling] == 0) continue;
            child = sibling;
            passed = prefix;
            prefix += share.mass[sibling];
            passes = prefix > target;
        }
        const unsigned passing = team_ballot(passes), positive = team_ballot(child >= 0);
        const int owner = passing ? __ffs(passing) - 1 : 31 - __clz(positive | 1);
        target -= __shfl_sync(WHOLE_WARP, passed, owner, TEAM);
        node = node * FAN + owner * SHARE + __shfl_sync(WHOLE_WARP, child < 0 ? 0 : child, owner, TEAM);
        level += level_size(ring, height);
    }
    return node;
}

DEVICE bool is_finite(float magnitude) { return __float_as_uint(magnitude) < 0x7F800000; }

DEVICE void record_largest(const Ring& ring, double priority) {
    // Floats that are not negative are ordered as their bits are. The word only grows, so a stale read
    // costs no more than a needless atomic.
    u64* largest = (u64*)ring.float_state + LARGEST;
    const u64 bits = __double_as_longlong(priority);
    if (bits > *(volatile u64*)largest) atomicMax(largest, bits);
}
