// The second launch of a read: copies by the plan, and finishes what needed the whole draw.
#include "block.cuh"
#include "copy.cuh"

struct Gather {
    IoColumns outs;
    float* weights;  // null unless the draw was by priority
    const void* beta;
    const i64* plan;
    i64 count, rows, beta_bits;
    Ring ring;
    Table table;
};

// Importance weights for this block's BLOCK entries.
DEVICE void weigh(const Gather& call, const double* masses) {
    const i64 index = (i64)blockIdx.x * BLOCK + threadIdx.x;
    const double mass = index < call.count ? masses[index] : 0, beta = scalar(call.beta, call.beta_bits);
    i64 least = Min::NONE;
    for (i64 block = threadIdx.x; block < blocks_for(call.count * TEAM); block += BLOCK)
        least = lesser(least, __double_as_longlong(masses[call.count + block]));
    const double smallest = __longlong_as_double(scan<Min>(least).total);
    if (mass > 0) call.weights[index] = exp2(beta * (log2(smallest) - log2(mass)));
    if (index == 0) call.ring.float_state[SMALLEST] = smallest;
}

// The first blocks finish the draw, and the rest copy a tile each.
COPY_KERNEL gather(const Gather call) {
    wait_for_previous_kernel();
    const i64 finishers = call.weights ? blocks_for(call.count) : 1;
    if (blockIdx.x >= finishers) {
        const Tile tile = find_tile(blockIdx.x - finishers, call.outs, call.table, call.rows);
        gather_tile(tile, call.plan, call.rows, &call.ring);
        return;
    }
    const i64* after_plan = call.plan + call.rows * READ_LANES;
    if (blockIdx.x == 0 && threadIdx.x == 0) call.ring.header[DRAWS] = *after_plan;
    if (call.weights) weigh(call, (const double*)after_plan + 1);
}
