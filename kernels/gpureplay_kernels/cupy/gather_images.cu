// The gather of a read that has images: it also shifts, scales and casts them.
#include "choose.cuh"
#include "fetch.cuh"
#include "images.cuh"
#include "weigh.cuh"

struct GatherImages {
    IoColumns outs;
    float* weights;  // null unless the draw was by priority
    const void* beta;
    const int* offsets;
    const i64* plan;
    i64 count, rows, beta_bits, time_major, advance, staged_at;
    const Fetch* fetches;  // null unless the read fetches offloaded rows
    const Image* images;
    i64 image_count;
    Ring ring;
    Table table;  // in which the images' columns have no tiles
};

DEVICE void image_block(const GatherImages& call, const Plan& plan, const Image& image, unsigned block, i64 draws) {
    const u64 thread = (u64)block * BLOCK + threadIdx.x, band = thread / image.groups;
    const i64 row = image.depths == 1 ? band : band / image.depths, rows = plan.rows_of(image.column);
    const i64 length = plan.places(image.column) ? plan.places(image.column) : call.ring.length;
    if (row >= rows) return;
    Column column = call.table.columns[image.column];
    const i64 piece_bytes = image.planes * image.height * image.width * image.channels * image.out_bytes;
    Group group = {};
    group.out = address_of(call.outs, call.table, image.column);
    group.out += row * (column.piece_major ? 1 : column.pieces) * piece_bytes;
    group.piece_step = (column.piece_major ? rows : 1) * image.planes;
    group.slot = plan.slots_of(image.column, column.lane)[row];
    if (call.fetches && call.fetches[image.column].at >= 0) {  // The staged row is a store of one slot.
        column.store = staged_row(call.plan, call.staged_at, call.fetches[image.column], row);
        column.lane = FIRST_ROW;
        group.slot = lesser(group.slot, 0);
    }
    group.plane = (band - row * image.depths) * IMAGE_DEPTH;
    group.first = thread - band * image.groups;
    if (image.shift) {
        i64 index = call.time_major ? row % call.count * length + row / call.count : row;
        if (image.stream == SHARED) index /= length;
        const u64 bits = random_word(random_word(random_key(call.ring, draws), STREAMS_AT - image.stream), index);
        group.dy = (int)((bits >> 32) * (2 * image.shift + 1) >> 32) - image.shift;
        group.dx = (int)((bits & 0xFFFFFFFF) * (2 * image.shift + 1) >> 32) - image.shift;
    }
    copy_image(group, image, column, call.ring);
}

// As `gather`, with the images' blocks before the other columns' tiles. DRAWS moves on by `advance` more.
// It keeps its loads in flight by planes, in more registers than a COPY_KERNEL may have.
KERNEL gather_images(const GatherImages call) {
    wait_for_previous_kernel();
    const i64 finishers = call.weights ? blocks_for(call.count) : 1;
    const i64* after_plan = call.plan + call.rows * READ_LANES;
    const i64 draws = *after_plan + call.advance;
    if (blockIdx.x < finishers) {
        if (blockIdx.x == 0 && threadIdx.x == 0) call.ring.header[DRAWS] = draws;
        if (call.weights) weigh(call, (const double*)after_plan + 1);
        return;
    }
    const Plan plan = {call.plan, call.count, call.rows, call.offsets};
    unsigned block = blockIdx.x - finishers;
    for (int index = 0; index < call.image_count; ++index) {
        const Image image = call.images[index];
        const unsigned blocks = blocks_for(plan.rows_of(image.column) * image.depths * image.groups);
        if (block < blocks) return image_block(call, plan, image, block, draws);
        block -= blocks;
    }
    gather_tile(find_tile(block, call.outs, call.table, plan), plan, &call.ring);
}
