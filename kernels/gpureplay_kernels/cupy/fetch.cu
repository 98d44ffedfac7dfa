// Brings offloaded rows over the bus.
#include "copy.cuh"
#include "fetch.cuh"

struct FetchRows {
    IoColumns outs;  // For a staged column, it has the scratch.
    const int* offsets;
    const i64* plan;
    i64 count, rows, staged_at;
    const Fetch* fetches;
    Ring ring;
    Table table;
};

// Where a piece of a column's row goes. Twins have pieces of one size, and as many rows.
DEVICE char* destination(const FetchRows& call, const Tile& tile, int index, i64 row, i64 piece, i64 rows) {
    const Fetch fetch = call.fetches[index];
    const i64 piece_bytes = tile.column.width * tile.column.word_bytes;
    if (fetch.at >= 0) return staged_row(call.plan, call.staged_at, fetch, row) + piece * piece_bytes;
    const i64 place = call.table.columns[index].piece_major ? piece * rows + row : row * tile.column.pieces + piece;
    return address_of(call.outs, call.table, index) + place * piece_bytes;
}

// Which piece a tile's frame is of the stack that begins in slot `other`, or -1. Its own stack begins in `slot`.
DEVICE int place_in_stack(const Ring& ring, const Tile& tile, i64 slot, i64 other) {
    if (other < 0) return -1;
    const i64 frame_slots = ring.envs * ring.frame_length;
    i64 gap = slot + tile.piece * ring.envs - other;
    gap += gap < 0 ? frame_slots : gap >= frame_slots ? -frame_slots : 0;
    return gap < tile.column.pieces * ring.envs && gap % ring.envs == 0 ? gap / ring.envs : -1;
}

template <class Word>
DEVICE void fetch_tile(const FetchRows& call, const Plan& plan, const Tile& tile) {
    const int twin = call.fetches[tile.index].twin, lane = tile.column.lane;
    const i64* slots = plan.slots_of(tile.index, lane) + tile.first_row;
    const i64* others = twin < 0 ? slots : plan.slots_of(twin, OBS_FRAMES + NEXT_FRAMES - lane) + tile.first_row;
    const Stored stored = stored_side(tile, &call.ring);
    Word words[PARTS] = {};
    int shared[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        const i64 slot = tile.inside(part) ? slots[tile.row(part)] : -1;
        shared[part] = twin < 0 || slot < 0 ? -1 : place_in_stack(call.ring, tile, slot, others[tile.row(part)]);
        if (slot >= 0 && (shared[part] < 0 || lane == OBS_FRAMES))
            words[part] = word_at<Word>(stored.at(slot, tile.word(part)));
    }
    const i64 rows = plan.rows_of(tile.index);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        if (!tile.inside(part) || (shared[part] >= 0 && lane != OBS_FRAMES)) continue;
        const i64 row = tile.first_row + tile.row(part), within = (tile.first_word + tile.word(part)) * sizeof(Word);
        word_at<Word>(destination(call, tile, tile.index, row, tile.piece, rows) + within) = words[part];
        if (shared[part] < 0) continue;
        word_at<Word>(destination(call, tile, twin, row, shared[part], rows) + within) = words[part];
    }
}

// A block copies a tile, as in `gather`. The bus is slow, so two blocks a multiprocessor have enough loads in flight.
KERNEL fetch(const FetchRows call) {
    wait_for_previous_kernel();
    const Plan plan = {call.plan, call.count, call.rows, call.offsets};
    const Tile tile = find_tile(blockIdx.x, call.outs, call.table, plan);
    const int bytes = tile.column.word_bytes;
    if (bytes == 16) fetch_tile<Bytes16>(call, plan, tile);
    else if (bytes == 8) fetch_tile<u64>(call, plan, tile);
    else if (bytes == 4) fetch_tile<unsigned>(call, plan, tile);
    else if (bytes == 2) fetch_tile<unsigned short>(call, plan, tile);
    else fetch_tile<unsigned char>(call, plan, tile);
}
