// A small read of rows in one launch. Each block chooses the rows that it needs, so none waits for another.
#include "copy.cuh"
#include "draw.cuh"

// `Draw` describes the members that it has too.
struct ReadRows {
    IoColumns outs;  // those of `gather`, and then the `returns` of `draw`
    i64 *ids, *steps;
    float* weights;
    bool* mask;
    void* discounts_or_first;
    i64* source_out;
    i64* given;
    const void* gamma;
    i64* plan;  // Each block has BLOCK words of it to itself.
    i64 count, source, band_bits, n_step, gamma_bits;
    const float* step_discounts;
    const Summand* summands;
    i64 mode, distinct, summand_count, column_count, band_tiles;
    Ring ring;
    Table table;
};

DEVICE char* returns_of(const ReadRows& call, int at) { return call.outs.carried[call.column_count + at]; }

// What `draw` would put in that lane of its plan, for a real row in this slot.
DEVICE i64 slot_in_lane(const ReadRows& call, int lane, const Row& row, i64 slot) {
    if (call.n_step > 1 && (lane == LAST_ROW || lane == NEXT_FRAMES))
        slot = discounted_walk(call, row, slot, Summand{}, 0).last;
    if (lane < OBS_FRAMES) return slot;
    return frame_slot(call.ring, row.env, call.ring.stacks[2 * slot + lane - OBS_FRAMES]);
}

// The entries are cut into bands of BLOCK, so that no thread has to choose two rows. A band's first block fills its
// attributes, and up to `band_tiles` more copy a tile of it each.
KERNEL read_rows(const ReadRows call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const i64 draws = ring.header[DRAWS];
    const u64 key = random_key(ring, draws);
    const unsigned band_blocks = 1 + call.band_tiles, place = blockIdx.x % band_blocks;
    const i64 band_start = (i64)(blockIdx.x / band_blocks) * BLOCK, entries = lesser(call.count - band_start, BLOCK);
    Tile tile = {};
    if (place) tile = find_tile(place - 1, call.outs, call.table, entries);
    tile.first_row += band_start;
    const i64 rows = place ? lesser(tile.rows, 1 << (TILE_BITS - tile.column.span_bits)) : entries;
    i64* own = call.plan + (i64)blockIdx.x * BLOCK;
    Row row = {};
    if (threadIdx.x < rows) {
        const i64 index = tile.first_row + threadIdx.x;
        i64 id;
        row = choose_without_tree(call, key, index, id);
        const i64 slot = row.real ? slot_of(ring, row.env, row.t) : -1;
        if (place) {
            own[threadIdx.x] = row.real ? slot_in_lane(call, tile.column.lane, row, slot) : -1;
        } else {
            store_entry(call, index, id, store_returns(call, index, row, slot, 0, 1).steps, row.real);
            call.mask[index] = row.real;
        }
    }
    if (place) {
        __syncthreads();
        const i64* lanes = own - tile.first_row - tile.column.lane * call.count;  // where a whole plan would begin
        gather_tile(tile, {lanes, call.count, call.count, nullptr}, &ring);
    }
    if (call.mode != GET && is_last_to_arrive(ring.arrivals + READS) && threadIdx.x == 0)
        count_draw(ring, ring.header + DRAWS, draws, row.real);
}
