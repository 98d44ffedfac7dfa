// Tiles of the scatter and the gather. One launch copies every column: its blocks are numbered through
// the first column's tiles, then the second's, and so on. A table of columns steers them, so the same
// code serves every schema.
#pragma once

#include "encode.cuh"

#ifndef CARRIED
#define CARRIED FEW_COLUMNS
#endif

constexpr int PARTS = (1 << TILE_BITS) / BLOCK;  // words that a thread has in flight

// A word is what a thread moves at once: the most bytes, up to 16, that divide a piece. A tile is
// 2 ** TILE_BITS words of one piece: a span of 2 ** span_bits words from each of several rows.
struct alignas(16) Column {
    char* store;
    const char* lookup;
    i64 width;  // words in a piece
    int word_bytes, out_word_bytes, element_bytes;
    int lane, pieces, spans, span_bits, piece_major, decode;
    int successor;  // This is the column of the previous row that it repeats within an episode, or -1.
};

// A column's cut is `spans * pieces << SPAN_BITS_WIDTH | span_bits`: enough to count its tiles.
struct Table {
    const Column* columns;
    const Encoding* encodings;
    const unsigned* cuts;
    char* const* pointed;  // the io_columns addresses beyond CARRIED, as `point` left them
    unsigned first_cuts[FEW_COLUMNS];  // again, where they cost no load
};

// For each column, the rows that come in or go out. A null address leaves the column out.
// The address of a source that is yet to be encoded comes with the bit UNENCODED.
struct IoColumns {
    char* carried[CARRIED];
};

DEVICE u64 marked_address_of(const IoColumns& io_columns, const Table& table, int index) {
    return (u64)(index < CARRIED ? io_columns.carried[index] : table.pointed[index - CARRIED]);
}

DEVICE char* address_of(const IoColumns& io_columns, const Table& table, int index) {
    return (char*)(marked_address_of(io_columns, table, index) & ~UNENCODED);
}

// It is null for a source of the stored dtype.
DEVICE const Encoding* encoding_of(const IoColumns& sources, const Table& table, int index) {
    return marked_address_of(sources, table, index) & UNENCODED ? table.encodings + index : nullptr;
}

struct alignas(16) Bytes16 {
    u64 low, high;
};

// Where the plan of a read's offsets begins in the scratch. That leaves room for the draw's masses and minima.
DEVICE i64 offsets_plan_at(i64 count, i64 rows) { return rows * READ_LANES + 1 + 2 * count; }

// A gather's plan of `rows` rows, for `count` entries. A column with offsets has a plan of its own.
struct Plan {
    const i64* lanes;
    i64 count, rows;
    const int* offsets;  // null if the read has none

    __device__ int word(int column, int which) const { return offsets[COLUMNS_AT + COLUMN_WORDS * column + which]; }
    __device__ int places(int column) const { return offsets ? word(column, OWN_PLACES) : 0; }
    __device__ i64 rows_of(int column) const { return places(column) ? places(column) * count : rows; }
    __device__ const i64* slots_of(int column, int lane) const {
        return lanes + (places(column) ? offsets_plan_at(count, rows) + word(column, OWN_START) * count : lane * rows);
    }
};

// A thread's `row` and `word` count from the tile's first, so that they take 32 bits.
struct Tile {
    Column column;
    char* io_columns;
    i64 first_row, first_word, piece;
    unsigned rows, words;  // that are inside the column
    int index;             // of the column
    const Encoding* encoding;  // null unless the source is yet to be encoded

    __device__ unsigned row(int part) const { return (part * BLOCK + threadIdx.x) >> column.span_bits; }
    __device__ unsigned word(int part) const { return (part * BLOCK + threadIdx.x) & ((1 << column.span_bits) - 1); }
    __device__ bool inside(int part) const { return row(part) < rows && word(part) < words; }
};

DEVICE Tile find_tile(unsigned tile, const IoColumns& io_columns, const Table& table, const Plan& plan) {
    int index = 0;
    i64 rows;
    for (;; ++index) {
        rows = plan.rows_of(index);
        const unsigned cut = index < FEW_COLUMNS ? table.first_cuts[index] : table.cuts[index];
        const int row_bits = TILE_BITS - cut % (1 << SPAN_BITS_WIDTH);
        const unsigned count = (unsigned)(((rows - 1) >> row_bits) + 1) * (cut >> SPAN_BITS_WIDTH);
        if (!address_of(io_columns, table, index)) continue;
        if (tile < count) break;
        tile -= count;
    }
    const Column column = table.columns[index];
    const unsigned run = tile / column.spans, band = run / column.pieces;
    const i64 first_row = (i64)band << (TILE_BITS - column.span_bits);
    const i64 first_word = (i64)(tile - run * column.spans) << column.span_bits;
    const unsigned height = lesser(rows - first_row, 1 << TILE_BITS);
    const unsigned words = lesser(column.width - first_word, 1 << TILE_BITS);
    const i64 piece = run - band * column.pieces;
    char* address = address_of(io_columns, table, index);
    return {column, address, first_row, first_word, piece, height, words, index, encoding_of(io_columns, table, index)};
}

// Where every column has so many rows.
DEVICE Tile find_tile(unsigned tile, const IoColumns& io_columns, const Table& table, i64 rows) {
    return find_tile(tile, io_columns, table, Plan{nullptr, rows, rows, nullptr});
}

// One side of a tile's copy: runs of words, `pitch` bytes apart. All that is the same for a thread's
// parts is worked out once, since narrow words leave few instructions to spare.
struct Side {
    char* start;
    i64 pitch;
    unsigned word_bytes;

    __device__ char* at(i64 run, unsigned word) const { return start + run * pitch + word * word_bytes; }
};

// Run i is piece `first + i * step` of `memory`.
DEVICE Side side_of(const Tile& tile, char* memory, unsigned word_bytes, i64 first, i64 step) {
    const i64 width = tile.column.width;
    return {memory + (first * width + tile.first_word) * word_bytes, step * width * word_bytes, word_bytes};
}

// The store's side, by slot. A stack's frames stride over the envs, and from slot `wraps_at` on they wrap.
struct Stored {
    Side side;
    i64 wraps_at, frame_slots;

    __device__ char* at(i64 slot, unsigned word) const {
        return side.at(slot < wraps_at ? slot : slot - frame_slots, word);
    }
};

// `ring` is null for a table without frames.
DEVICE Stored stored_side(const Tile& tile, const Ring* ring) {
    const Column& column = tile.column;
    const bool framed = ring && column.lane >= OBS_FRAMES;
    const i64 first = framed ? tile.piece * ring->envs : tile.piece;
    const i64 frame_slots = framed ? ring->envs * ring->frame_length : 0;
    const Side side = side_of(tile, column.store, column.word_bytes, first, framed ? 1 : column.pieces);
    return {side, frame_slots - first, frame_slots};
}

// A thread's share of a tile. A word that is not read is zeros. Addresses are worked out whether or not
// they are used, which spares a branch for each.
struct Moves {
    const char* from[PARTS];
    char* to[PARTS];
    bool read[PARTS], written[PARTS];
};

template <class Word>
DEVICE void move_words(const Moves& moves, int offset = 0) {
    Word words[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        words[part] = Word{};
        if (moves.read[part]) words[part] = word_at<Word>(moves.from[part] + offset);
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
        if (moves.written[part]) word_at<Word>(moves.to[part] + offset) = words[part];
}

DEVICE void move(const Moves& moves, const Tile& tile) {
    const int bytes = tile.column.word_bytes;
    if (bytes == 1 || (u64)tile.io_columns & (bytes - 1)) {  // only a user's view can be misaligned
#pragma unroll 1
        for (int offset = 0; offset < bytes; ++offset) move_words<unsigned char>(moves, offset);
    } else if (bytes == 16) {
        move_words<Bytes16>(moves);
    } else if (bytes == 8) {
        move_words<u64>(moves);
    } else if (bytes == 4) {
        move_words<unsigned>(moves);
    } else {
        move_words<unsigned short>(moves);
    }
}

// A stored element as an output element, by their bits.
DEVICE u64 decode_element(u64 bits, const Column& column, int out_bytes) {
    if (column.decode == LOOKUP) return load_bits(column.lookup + bits * out_bytes, out_bytes);
    if (column.decode == UNSIGNED) return bits;
    if (column.decode == SIGNED) {
        const u64 sign = 1ull << (8 * column.element_bytes - 1);
        return ((bits ^ sign) - sign) & ~0ull >> (64 - 8 * out_bytes);
    }
    const float value = float_of(bits, column.decode);
    return out_bytes == 8 ? __double_as_longlong(value) : __float_as_uint(value);
}

// A stored word of up to 8 bytes widens to an output word of up to 16.
DEVICE void decode(const Moves& moves, const Tile& tile) {
    const Column& column = tile.column;
    const int bytes = column.out_word_bytes, out_bytes = bytes * column.element_bytes / column.word_bytes;
    u64 stored[PARTS];
    Bytes16 words[PARTS] = {};
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
        stored[part] = moves.read[part] ? load_bits(moves.from[part], column.word_bytes) : 0;
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += out_bytes) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const u64 element = stored[part] & ((1ull << 8 * column.element_bytes) - 1);
            const u64 bits = moves.read[part] ? decode_element(element, column, out_bytes) << offset % 8 * 8 : 0;
            words[part].low |= offset < 8 ? bits : 0;
            words[part].high |= offset < 8 ? 0 : bits;
            stored[part] >>= 8 * column.element_bytes;
        }
    }
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        char* to = moves.to[part];
        if (!moves.written[part]) continue;
        if (bytes == 2 || (u64)to & (bytes - 1)) {
#pragma unroll 1
            for (int at = 0; at < bytes; at += 2)
                word_at<unsigned short>(to + at) = (at < 8 ? words[part].low : words[part].high) >> at % 8 * 8;
        } else if (bytes == 16) {
            word_at<Bytes16>(to) = words[part];
        } else if (bytes == 8) {
            word_at<u64>(to) = words[part].low;
        } else {
            word_at<unsigned>(to) = words[part].low;
        }
    }
}

// Copies out by a plan, with zeros for slot -1. Without a ring there is one lane.
DEVICE void gather_tile(const Tile& tile, const Plan& plan, const Ring* ring) {
    const Column& column = tile.column;
    const i64* lane = plan.slots_of(tile.index, ring ? column.lane : 0) + tile.first_row;
    const i64 rows = plan.rows_of(tile.index);
    i64 slots[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) slots[part] = tile.inside(part) ? lane[tile.row(part)] : -1;
    const i64 step = column.piece_major ? 1 : column.pieces;
    const i64 first = tile.first_row * step + (column.piece_major ? tile.piece * rows : tile.piece);
    const Side out = side_of(tile, tile.io_columns, column.out_word_bytes, first, step);
    const Stored stored = stored_side(tile, ring);
    Moves moves;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        moves.from[part] = stored.at(slots[part], tile.word(part));
        moves.to[part] = out.at(tile.row(part), tile.word(part));
        moves.read[part] = slots[part] >= 0;
        moves.written[part] = tile.inside(part);
    }
    if (column.decode == VERBATIM) move(moves, tile);
    else decode(moves, tile);
}

// A source's word of up to 16 bytes narrows to a stored word of up to 8. Its first element's load fetches the others.
// Every thread makes the call, for a word that it may not read. If the tile `checks`, it records any misfit.
DEVICE u64 encode_word(const char* from, bool is_read, bool checks, const Tile& tile, int part, i64 rows,
                       const Ring& ring) {
    const Encoding& encoding = *tile.encoding;
    const int bytes = tile.column.element_bytes;
    unsigned counts = 0;
    u64 word = 0;
    bool is_lost = false;
#pragma unroll 1
    for (int at = 0; at * bytes < tile.column.word_bytes && tile.inside(part); ++at) {
        const Encoded encoded = is_read ? Run{from, &encoding}.encoded(at) : Encoded{0, false, false, false};
        word |= (u64)encoded.bits << 8 * at * bytes;
        counts += counts_of(encoded);
        is_lost |= encoded.is_lost;
    }
    if (checks && encoding.encode == LOOKUP)
        is_lost |= is_off_scale(counts, tile.column.span_bits, tile.first_row + tile.row(part), rows, encoding, ring);
    if (is_lost) atomicOr((u64*)ring.header + FAULTS, (u64)encoding.fault);
    return word;
}

// `plan` points to its lanes, or works out their words as it is indexed.
template <class Lanes>
DEVICE void scatter_tile(const Tile& tile, Lanes plan, i64 rows, const Ring* ring) {
    const Column& column = tile.column;
    const bool framed = ring && column.lane >= OBS_FRAMES, single = framed && !ring->stacked;
    const bool padding = framed && ring->zero_padding && tile.piece < column.pieces - 1;
    const Lanes lane = plan + (framed ? column.lane : 0) * rows + tile.first_row;
    const int counts = column.lane == OBS_FRAMES ? OBS_WRITTEN - OBS_FRAMES : NEXT_WRITTEN - NEXT_FRAMES;
    const auto slot_at = [&](int part) { return tile.inside(part) ? lane[tile.row(part)] : -1; };
    const auto fresh_at = [&](int part) {  // how many of the row's last pieces to write
        return tile.inside(part) && framed ? lane[counts * rows + tile.row(part)] : column.pieces;
    };
    const i64 step = single ? 1 : column.pieces, first = tile.first_row * step + (single ? 0 : tile.piece);
    if (ring && tile.encoding) {
        // Frames that are stored already are checked too. A single frame is checked by the tiles of the last piece.
        const bool checks = !single || tile.piece == column.pieces - 1;
        const Side given = side_of(tile, tile.io_columns, column.out_word_bytes, first, step);
        const Stored stored = stored_side(tile, ring);
#pragma unroll 1
        for (int part = 0; part < PARTS; ++part) {  // One at a time, since more would not fit the registers.
            const unsigned row = tile.row(part), word = tile.word(part);
            const i64 slot = slot_at(part);
            const bool is_written = slot >= 0 && tile.piece >= column.pieces - fresh_at(part);
            const bool is_read = framed && checks ? tile.inside(part) && plan[tile.first_row + row] >= 0 : is_written;
            const u64 bits = encode_word(given.at(row, word), is_read, checks, tile, part, rows, *ring);
            if (is_written) store_bits(stored.at(slot, word), column.word_bytes, padding ? 0 : bits);
        }
        return;
    }
    i64 slots[PARTS], fresh[PARTS];
#pragma unroll
    for (int part = 0; part < PARTS; ++part) slots[part] = slot_at(part), fresh[part] = fresh_at(part);
    const Side given = side_of(tile, tile.io_columns, column.word_bytes, first, step);
    const Stored stored = stored_side(tile, ring);
    Moves moves;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        moves.from[part] = given.at(tile.row(part), tile.word(part));
        moves.to[part] = stored.at(slots[part], tile.word(part));
        moves.written[part] = slots[part] >= 0 && tile.piece >= column.pieces - fresh[part];
        moves.read[part] = moves.written[part] && !padding;
    }
    move(moves, tile);
}
