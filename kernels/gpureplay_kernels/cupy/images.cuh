// Tiles of images: a thread takes 16 bytes of output from each of up to IMAGE_DEPTH planes of one row.
// All planes of a row shift alike, so it works out once where its elements come from.
#pragma once

#include "copy.cuh"

// An ImageCopy, which images.py explains, with dtypes as kinds of number.
struct Image {
    double scale, offset;
    float high_scale, high_offset, low_scale, low_offset;
    i64 planes;
    i64 depths;  // that cover a row's planes
    int column, height, width, channels, shift, stream, arithmetic, kind, out_kind;
    int groups;  // of 16 bytes of output, that cover a plane
};

#ifdef __CUDACC__
DEVICE unsigned short half_of_float(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

// To the nearest, ties to even. Not for NaN.
DEVICE unsigned short brain_of_float(float value) {
    const unsigned bits = __float_as_uint(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// The ways from a stored element to the bits of an output. Bytes have quick ones of their own.
struct MovedByte {
    typedef unsigned char Out;
    DEVICE int stored_bytes(const Column&) { return 1; }
    DEVICE Out of(u64 bits, const Image&, const Column&) { return bits; }
};

template <class Word, int KIND>
struct SplitByte {
    typedef Word Out;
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
    i64 row, slot, first_plane;
    unsigned first;  // counted in groups, within the plane
    int dy, dx;
};

DEVICE int clamped(int value, int size) { return value < 0 ? 0 : value < size ? value : size - 1; }

template <class Way>
DEVICE void copy_group(const Group& group, const Image& image, const Column& column, char* out, i64 rows, const Ring& ring) {
    typedef typename Way::Out Out;
    constexpr int COUNT = 16 / sizeof(Out);
    const unsigned plane = image.height * image.width * image.channels, first = group.first * COUNT;
    const int bytes = Way::stored_bytes(column);
    unsigned sources[COUNT];  // those past the plane's end are clamped like the rest, and so stay inside it
    unsigned channel = first % image.channels, x = first / image.channels % image.width, y = first / image.channels / image.width;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        sources[i] = (clamped(y + group.dy, image.height) * image.width + clamped(x + group.dx, image.width)) * image.channels + channel;
        if (++channel == image.channels) channel = 0, ++x;
        if (x == image.width) x = 0, ++y;
    }

    const bool framed = column.lane >= OBS_FRAMES;
    const i64 frame_slots = ring.envs * ring.frame_length;
    i64 piece = group.first_plane ? group.first_plane / image.planes : 0, within = group.first_plane - piece * image.planes;
#pragma unroll 1
    for (int depth = 0; depth < IMAGE_DEPTH && piece < column.pieces; ++depth) {
        union {
            Out elements[COUNT];
            Bytes16 whole;
        } result = {};
        if (group.slot >= 0) {
            i64 stored = framed ? group.slot + piece * ring.envs : group.slot * column.pieces + piece;
            if (framed && stored >= frame_slots) stored -= frame_slots;
            const char* from = column.store + (stored * image.planes + within) * plane * bytes;
            u64 loaded[COUNT];
#pragma unroll
            for (int i = 0; i < COUNT; ++i) loaded[i] = load_bits(from + (u64)sources[i] * bytes, bytes);
#pragma unroll
            for (int i = 0; i < COUNT; ++i) result.elements[i] = Way::of(loaded[i], image, column);
        }
        const i64 target = column.piece_major ? piece * rows + group.row : group.row * column.pieces + piece;
        char* to = out + ((target * image.planes + within) * plane + first) * sizeof(Out);
        if (plane % COUNT == 0) {
            word_at<Bytes16>(to) = result.whole;
        } else {
#pragma unroll
            for (int i = 0; i < COUNT; ++i)
                if (first + i < plane) word_at<Out>(to + i * sizeof(Out)) = result.elements[i];
        }
        if (++within == image.planes) within = 0, ++piece;
    }
}

DEVICE void copy_image(const Group& group, const Image& image, const Column& column, char* out, i64 rows, const Ring& ring) {
    const int kind = image.out_kind;
    if (image.arithmetic == SPLIT) {
        if (kind == SINGLE) copy_group<SplitByte<unsigned, SINGLE>>(group, image, column, out, rows, ring);
        else if (kind == HALF) copy_group<SplitByte<unsigned short, HALF>>(group, image, column, out, rows, ring);
        else copy_group<SplitByte<unsigned short, BRAIN>>(group, image, column, out, rows, ring);
    } else if (kind == BYTE) {
        copy_group<MovedByte>(group, image, column, out, rows, ring);
    } else if (kind == DOUBLE) {
        copy_group<AnyElement<u64>>(group, image, column, out, rows, ring);
    } else if (kind == SINGLE) {
        copy_group<AnyElement<unsigned>>(group, image, column, out, rows, ring);
    } else {
        copy_group<AnyElement<unsigned short>>(group, image, column, out, rows, ring);
    }
}
