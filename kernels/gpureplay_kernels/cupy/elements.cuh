// Single elements, by their bits.
#pragma once

#include "constants.cuh"

// The compiler cannot tell that an address read from a table is in global memory.
template <class Word>
DEVICE Word& word_at(const char* address) {
    __builtin_assume(__isGlobal(address));
    return *(Word*)address;
}

DEVICE u64 load_bits(const char* address, int bytes) {
    if (bytes == 1) return word_at<unsigned char>(address);
    if (bytes == 2) return word_at<unsigned short>(address);
    return bytes == 4 ? word_at<unsigned>(address) : word_at<u64>(address);
}

DEVICE void store_bits(char* address, int bytes, u64 bits) {
    if (bytes == 1) word_at<unsigned char>(address) = bits;
    else if (bytes == 2) word_at<unsigned short>(address) = bits;
    else if (bytes == 4) word_at<unsigned>(address) = bits;
    else word_at<u64>(address) = bits;
}

DEVICE float float_of_half(unsigned half) {
    const unsigned sign = (half & 0x8000) << 16, rest = (half & 0x7FFF) << 13;
    if (rest >= 0x7C00 << 13) return __uint_as_float(sign | 0x7F800000 | rest);
    return __uint_as_float(sign | rest) * 0x1p112f;  // moves the exponent's bias, and is exact for subnormals
}

// `kind` is FLOAT16, BFLOAT16 or FLOAT32.
DEVICE float float_of(u64 bits, int kind) {
    return kind == FLOAT16 ? float_of_half(bits) : __uint_as_float(kind == BFLOAT16 ? bits << 16 : bits);
}

DEVICE unsigned short half_of_float(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

// To the nearest, ties to even. Not for NaN.
DEVICE unsigned short brain_of_float(float value) {
    const unsigned bits = __float_as_uint(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
