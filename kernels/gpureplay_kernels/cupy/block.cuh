// What the threads of a block, or of a team, compute together. Every thread must make the call.
#pragma once

#include "constants.cuh"

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xFFFFFFFF;

struct Sum {
    static constexpr i64 NONE = 0;
    DEVICE i64 of(i64 left, i64 right) { return left + right; }
};

struct Max {  // of values from -1 up
    static constexpr i64 NONE = -1;
    DEVICE i64 of(i64 left, i64 right) { return greater(left, right); }
};

struct Min {  // of the bits of float64s that are not negative, which are ordered as the numbers are
    static constexpr i64 NONE = 0x7FF0000000000000;
    DEVICE i64 of(i64 left, i64 right) { return lesser(left, right); }
};

struct Scanned {
    i64 before, total;  // of the threads above this one, and of its whole column
};

// Scans down the block, seen as rows of `width` threads: 1, PLACED_ENVS or BLOCK.
template <class Op>
DEVICE Scanned scan(i64 value, int width = 1) {
    if (width == BLOCK) return {Op::NONE, value};
    __shared__ i64 totals[BLOCK / WARP][PLACED_ENVS];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, column = lane & (width - 1);
    for (int distance = width; distance < WARP; distance *= 2) {
        const i64 above = __shfl_up_sync(WHOLE_WARP, value, distance);
        if (lane >= distance) value = Op::of(above, value);
    }
    Scanned result = {__shfl_up_sync(WHOLE_WARP, value, width), Op::NONE};
    if (lane < width) result.before = Op::NONE;
    if (lane >= WARP - width) totals[warp][column] = value;
    __syncthreads();
    for (int other = 0; other < BLOCK / WARP; ++other) {
        if (other == warp) result.before = Op::of(result.total, result.before);
        result.total = Op::of(result.total, totals[other][column]);
    }
    __syncthreads();  // before the next scan overwrites the totals
    return result;
}

// Every block of a launch calls this once, and none waits. It is true in the last to do so, which may then change what
// the others read before their calls, and read what they wrote. `counter` is 0 again afterwards.
DEVICE bool is_last_to_arrive(unsigned* counter) {
    __syncthreads();  // One thread counts for the whole block.
    bool is_last = false;
    if (threadIdx.x == 0) {
        unsigned earlier;
        asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(counter) : "memory");
        is_last = earlier == gridDim.x - 1;
        if (is_last) atomicExch(counter, 0);
    }
    return __syncthreads_or(is_last);
}

// A team is TEAM neighbouring threads that work on one entry.
DEVICE int team_member() { return threadIdx.x % TEAM; }

template <class Value>
DEVICE Value team_sum(Value value) {
    for (int distance = 1; distance < TEAM; distance *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

// Bit i is member i's vote.
DEVICE unsigned team_ballot(bool vote) {
    return __ballot_sync(WHOLE_WARP, vote) >> (threadIdx.x % WARP - team_member()) & ((1 << TEAM) - 1);
}
