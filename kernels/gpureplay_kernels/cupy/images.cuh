// Tiles of images: a thread takes 16 bytes of output from each of up to IMAGE_DEPTH planes of one row.
// All planes of a row shift alike, so it works out once where its elements come from.
#pragma once

#include "copy.cuh"

// An ImageCopy, which images.py explains, with dtypes as kinds of number.
struct Image {
    double scale, offset;
    float high_scale, high_offset, low_scale, low_offset;
    i64 planes;
    int column, height, width, channels, shift, stream, arithmetic, kind, out_kind;
    int out_bytes;
    int depths;  // that cover a row's planes
    int groups;  // of 16 bytes of output, that cover a plane
};

// The ways from a stored element to the bits of an output. Bytes have quick ones of their own.
// A thread loads AHEAD planes before it stores any, to keep enough loads in flight.
struct MovedByte {
    typedef unsigned char Out;
    static constexpr int AHEAD = 1;
    DEVICE int stored_bytes(const Column&) { return 1; }
    DEVICE Out of(u64 bits, const Image&, const Column&) { return bits; }
};

template <class Word, int KIND>
struct SplitByte {
    typedef Word Out;
    static constexpr int AHEAD = 3;
    DEVICE int stored_bytes(const Column&) { return 1; }
    DEVICE Out of(u64 bits, const Image& image, const Column&) {
        const float x = (unsigned char)bits;
        const float value = fmaf(x, image.high_scale, image.high_offset) + fmaf(x, image.low_scale, image.low_offset);
        return KIND == SINGLE ? __float_as_uint(value) : KIND == HALF ? half_of_float(value) : brain_of_float(value);
    }
};

template <class Word>
struct AnyElement {
    typedef Word Out;
    static constexpr int AHEAD = 1;
    DEVICE int stored_bytes(const Column& column) { return column.element_bytes; }
    DEVICE Out of(u64 bits, const Image& image, const Column& column) {
        const int kind = image.kind;
        if (column.decode != VERBATIM) bits = decode_element(bits, column, kind == DOUBLE ? 8 : kind == SINGLE ? 4 : 2);
        if (image.arithmetic == MOVE) return bits;
        const float narrow = kind == BYTE ? (float)(unsigned)bits
                             : kind == HALF ? float_of_half(bits)
                                            : __uint_as_float(kind == BRAIN ? bits << 16 : bits);
        const double x = kind == DOUBLE ? __longlong_as_double(bits) : narrow;
        const double value = __dadd_rn(__dmul_rn(x, image.scale), image.offset);
        if (sizeof(Out) == 8) return __double_as_longlong(value);
        if (sizeof(Out) == 4) return __float_as_uint(value);
        return image.out_kind == HALF ? half_of_float(value) : value == value ? brain_of_float(value) : 0x7FC0;
    }
};

// One thread's share of an image.
struct Group {
    char* out;       // where the row begins
    i64 piece_step;  // planes from one of its pieces to the next, in the output
    i64 slot, plane;
    unsigned first;  // counted in groups, within the plane
    int dy, dx;
};

DEVICE int clamped(int value, int size) { return value < 0 ? 0 : value < size ? value : size - 1; }

// A plane of a row: which piece it is in, and which of that piece's planes it is.
struct Plane {
    i64 piece, within;

    __device__ void advance(const Image& image) {
        if (++within == image.planes) within = 0, ++piece;
    }
};

// The place in the plane of each of COUNT elements from `first`. Those past the end are clamped like the rest.
template <int COUNT>
DEVICE void find_sources(unsigned* sources, unsigned first, const Group& group, const Image& image) {
    const unsigned pixel = first / image.channels;
    unsigned channel = first % image.channels, x = pixel % image.width, y = pixel / image.width;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const unsigned line = clamped(y + group.dy, image.height);
        sources[i] = (line * image.width + clamped(x + group.dx, image.width)) * image.channels + channel;
        if (++channel == image.channels) channel = 0, ++x;
        if (x == image.width) x = 0, ++y;
    }
}

template <class Way>
DEVICE void copy_group(const Group& group, const Image& image, const Column& column, const Ring& ring) {
    typedef typename Way::Out Out;
    constexpr int COUNT = 16 / sizeof(Out);
    const unsigned size = image.height * image.width * image.channels, first = group.first * COUNT;
    const int bytes = Way::stored_bytes(column);
    const bool framed = column.lane >= OBS_FRAMES, real = group.slot >= 0;
    const i64 frame_slots = ring.envs * ring.frame_length, piece = group.plane ? group.plane / image.planes : 0;
    unsigned sources[COUNT];
    find_sources<COUNT>(sources, first, group, image);
    Plane read = {piece, group.plane - piece * image.planes}, written = read;
#pragma unroll 1
    for (int depth = 0; depth < IMAGE_DEPTH && read.piece < column.pieces; depth += Way::AHEAD) {
        u64 loaded[Way::AHEAD][COUNT] = {};
#pragma unroll
        for (int ahead = 0; ahead < Way::AHEAD; ++ahead, read.advance(image)) {
            if (!real || read.piece >= column.pieces) continue;
            i64 stored = framed ? group.slot + read.piece * ring.envs : group.slot * column.pieces + read.piece;
            if (framed && stored >= frame_slots) stored -= frame_slots;
            const char* from = column.store + (stored * image.planes + read.within) * size * bytes;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) loaded[ahead][i] = load_bits(from + (u64)sources[i] * bytes, bytes);
        }
#pragma unroll
        for (int ahead = 0; ahead < Way::AHEAD; ++ahead, written.advance(image)) {
            if (written.piece >= column.pieces) continue;
            union {
                Out elements[COUNT];
                Bytes16 whole;
            } result;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) result.elements[i] = Way::of(loaded[ahead][i], image, column);
            if (!real) result.whole = {};
            char* to = group.out + ((written.piece * group.piece_step + written.within) * size + first) * sizeof(Out);
            if (size % COUNT == 0) {
                word_at<Bytes16>(to) = result.whole;
                continue;
            }
#pragma unroll
            for (int i = 0; i < COUNT; ++i)
                if (first + i < size) word_at<Out>(to + i * sizeof(Out)) = result.elements[i];
        }
    }
}

DEVICE void copy_image(const Group& group, const Image& image, const Column& column, const Ring& ring) {
    const int kind = image.out_kind;
    if (image.arithmetic == SPLIT) {
        if (kind == SINGLE) copy_group<SplitByte<unsigned, SINGLE>>(group, image, column, ring);
        else if (kind == HALF) copy_group<SplitByte<unsigned short, HALF>>(group, image, column, ring);
        else copy_group<SplitByte<unsigned short, BRAIN>>(group, image, column, ring);
    } else if (kind == BYTE) {
        copy_group<MovedByte>(group, image, column, ring);
    } else if (kind == DOUBLE) {
        copy_group<AnyElement<u64>>(group, image, column, ring);
    } else if (kind == SINGLE) {
        copy_group<AnyElement<unsigned>>(group, image, column, ring);
    } else {
        copy_group<AnyElement<unsigned short>>(group, image, column, ring);
    }
}
