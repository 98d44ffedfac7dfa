// Narrows or quantizes a write's values between their load and their store, and finds those that do not fit.
#pragma once

#include "block.cuh"
#include "elements.cuh"

// As in gpu/encoding.py, which explains it.
struct Encoding {
    double lowest, highest, low, scale;
    i64 fault, counter, counter_step;
    int encode, given, given_bytes, stored_bytes, elements, least_far;
};

struct Encoded {
    unsigned bits;
    bool is_lost, is_far, is_shown;  // Only levels have the last two. A zero shows no scale.
};

DEVICE Encoded level_of(double value, const Encoding& encoding) {
    const double level = fmin(fmax((value - encoding.low) * encoding.scale, 0.0), 255.0);  // NaN becomes 0.
    const bool is_shown = value != 0, is_far = is_shown && (value < encoding.lowest || value > encoding.highest);
    return {(unsigned)__double2int_rn(level), value != value, is_far, is_shown};
}

// To the nearest, ties to even. A NaN becomes the usual quiet NaN, whatever its payload.
DEVICE Encoded narrowed_float(float value, bool was_infinite, int kind) {
    unsigned bits = __float_as_uint(value), infinity = 0x7F800000, magnitude = 0x7FFFFFFF;
    if (kind == FLOAT16) {
        bits = value == value ? half_of_float(value) : (bits >> 16 & 0x8000) | 0x7E00;
        infinity = 0x7C00, magnitude = 0x7FFF;
    } else if (kind == BFLOAT16) {
        bits = value == value ? brain_of_float(value) : 0x7FC0;
        infinity = 0x7F80, magnitude = 0x7FFF;
    }
    return {bits, (bits & magnitude) == infinity && !was_infinite, false, false};
}

DEVICE Encoded narrowed_integer(u64 bits, const Encoding& encoding) {
    const u64 count = 1ull << 8 * encoding.stored_bytes;  // of the integers that fit
    const u64 given_mask = ~0ull >> (64 - 8 * encoding.given_bytes);
    const u64 from_lowest = (bits + (encoding.encode == SIGNED ? count / 2 : 0)) & given_mask;
    return {(unsigned)(bits & (count - 1)), from_lowest >= count, false, false};
}

// Elements of a source, or of a store.
struct Run {
    const char* start;
    const Encoding* encoding;  // null if they have the stored dtype

    // For a run that has an encoding.
    __device__ Encoded encoded(i64 index) const {
        const int bytes = encoding->given_bytes, kind = encoding->encode;
        const u64 bits = load_bits(start + index * bytes, bytes);
        if (kind == SIGNED || kind == UNSIGNED) return narrowed_integer(bits, *encoding);
        if (bytes == 8) {
            const double value = __longlong_as_double(bits);
            return kind == LOOKUP ? level_of(value, *encoding) : narrowed_float(value, isinf(value), FLOAT32);
        }
        const float value = float_of(bits, encoding->given);
        return kind == LOOKUP ? level_of(value, *encoding) : narrowed_float(value, isinf(value), kind);
    }

    __device__ u64 stored_bits(i64 index, int stored_bytes) const {
        return encoding ? encoded(index).bits : load_bits(start + index * stored_bytes, stored_bytes);
    }
};

// Within a warp, the three counts of a counter take so many bits each.
constexpr int WARP_COUNT_BITS = 10;

DEVICE unsigned counts_of(const Encoded& element) {
    return 1 << 2 * WARP_COUNT_BITS | element.is_far << WARP_COUNT_BITS | element.is_shown;
}

// Whether the warp completes the thread's row, and most of that row's values are far. gpu/encoding.py says how.
// Every thread makes the call. Each `1 << span_bits` of them share a row, and `own` is the sum of a thread's counts.
DEVICE bool is_off_scale(unsigned own, int span_bits, i64 row, i64 rows, const Encoding& encoding, const Ring& ring) {
    const bool across_rows = encoding.elements == 1;
    const int sharers = across_rows ? WARP : lesser(WARP, 1 << span_bits);
    for (int distance = 1; distance < sharers; distance *= 2) own += __shfl_xor_sync(WHOLE_WARP, own, distance);
    if (threadIdx.x & (sharers - 1) || !own) return false;
    constexpr u64 IN_WARP = (1 << WARP_COUNT_BITS) - 1, IN_COUNTER = (1 << COUNT_BITS) - 1;
    const u64 expected = across_rows ? rows : encoding.elements, seen = own >> 2 * WARP_COUNT_BITS;
    u64 counts = seen << 2 * COUNT_BITS | (own >> WARP_COUNT_BITS & IN_WARP) << COUNT_BITS | (own & IN_WARP);
    if (seen < expected) {
        u64* counter = ring.counters + encoding.counter + row * encoding.counter_step;
        counts += atomicAdd(counter, counts);
        if (counts >> 2 * COUNT_BITS < expected) return false;
        atomicExch(counter, 0);
    }
    const int far = counts >> COUNT_BITS & IN_COUNTER, shown = counts & IN_COUNTER;
    return 2 * far > shown && far >= encoding.least_far;
}
