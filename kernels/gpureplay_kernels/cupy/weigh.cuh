// The importance weights of a draw, which need the least mass of all its blocks.
#pragma once

#include "block.cuh"

// Importance weights for this block's BLOCK entries.
template <class Gather>
DEVICE void weigh(const Gather& call, const double* masses) {
    const i64 index = (i64)blockIdx.x * BLOCK + threadIdx.x;
    const double mass = index < call.count ? masses[index] : 0, beta = scalar(call.beta, call.beta_bits);
    i64 least = Min::NONE;
    for (i64 block = threadIdx.x; block < lesser(blocks_for(call.count * TEAM), MOST_MINIMA); block += BLOCK)
        least = lesser(least, __double_as_longlong(masses[call.count + block]));
    const double smallest = __longlong_as_double(scan<Min>(least).total);
    if (mass > 0) call.weights[index] = exp2(beta * (log2(smallest) - log2(mass)));
    if (index == 0) call.ring.float_state[SMALLEST] = smallest;
}
