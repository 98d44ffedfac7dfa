// The second launch of a read: copies by the plan, and finishes what needed the whole draw.
#include "copy.cuh"
#include "weigh.cuh"

struct Gather {
    IoColumns outs;
    float* weights;  // null unless the draw was by priority
    const void* beta;
    const int* offsets;
    const i64* plan;
    i64 count, rows, beta_bits;
    Ring ring;
    Table table;
};

// The first blocks finish the draw, and the rest copy a tile each.
COPY_KERNEL gather(const Gather call) {
    wait_for_previous_kernel();
    const i64 finishers = call.weights ? blocks_for(call.count) : 1;
    if (blockIdx.x >= finishers) {
        const Plan plan = {call.plan, call.count, call.rows, call.offsets};
        gather_tile(find_tile(blockIdx.x - finishers, call.outs, call.table, plan), plan, &call.ring);
        return;
    }
    const i64* after_plan = call.plan + call.rows * READ_LANES;
    if (blockIdx.x == 0 && threadIdx.x == 0) call.ring.header[DRAWS] = *after_plan;
    if (call.weights) weigh(call, (const double*)after_plan + 1);
}
