// The part of CUDA that the kernels use, so that a host compiler can build them. grid_on_host.cpp runs them.
#pragma once

#include <math.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __shared__ static  // blocks run one after another
#define __builtin_assume(condition)

struct Index {
    unsigned x;
};
extern Index threadIdx, blockIdx, gridDim;

// These let other threads run. `site` is the caller's line: threads that meet must come from the same one.
int block_or(int vote, int site);
const unsigned long long* warp_exchange(unsigned long long own, int site);  // every lane's value

template <class To, class From>
inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

template <class Value>
inline Value value_of_lane(Value own, unsigned lane, int site) {
    if constexpr (sizeof own == 8) {
        return same_bits<Value>(warp_exchange(same_bits<unsigned long long>(own), site)[lane]);
    } else {
        return same_bits<Value>((unsigned)warp_exchange(same_bits<unsigned>(own), site)[lane]);
    }
}

#define SITE int site = __builtin_LINE()

inline void __syncthreads(SITE) { block_or(0, site); }
inline int __syncthreads_or(int vote, SITE) { return block_or(vote, site); }

template <class Value>
inline Value __shfl_sync(unsigned, Value own, int lane, int width = 32, SITE) {
    return value_of_lane(own, threadIdx.x % 32 / width * width + lane % width, site);
}

template <class Value>
inline Value __shfl_up_sync(unsigned, Value own, unsigned distance, int width = 32, SITE) {
    return value_of_lane(own, threadIdx.x % 32 - (threadIdx.x % width < distance ? 0 : distance), site);
}

template <class Value>
inline Value __shfl_xor_sync(unsigned, Value own, int bits, SITE) {
    return value_of_lane(own, threadIdx.x % 32 ^ bits, site);
}

unsigned warp_ballot(bool vote, int site);
inline unsigned __ballot_sync(unsigned, int vote, SITE) { return warp_ballot(vote, site); }

// A thread runs undisturbed until it meets others, so plain code is atomic.
template <class Word>
inline Word atomicCAS(Word* address, Word expected, Word value) {
    const Word old = *address;
    if (old == expected) *address = value;
    return old;
}

template <class Word>
inline void atomicOr(Word* address, Word value) {
    *address |= value;
}

template <class Word>
inline void atomicMax(Word* address, Word value) {
    if (*address < value) *address = value;
}

inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __clz(int word) { return word ? __builtin_clz(word) : 32; }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
inline unsigned short half_of_float(float value) { return same_bits<unsigned short>((_Float16)value); }
inline double __dmul_rn(double left, double right) { return left * right; }  // built without contraction
inline double __dadd_rn(double left, double right) { return left + right; }

// What host.py looks up for each kernel: how to call it on packed arguments, and how many bytes they are.
struct Entry {
    void (*call)(const void* arguments);
    unsigned long bytes;
};

template <auto kernel, class Arguments>
constexpr Entry entry_of(void (*)(Arguments)) {
    return {[](const void* arguments) { kernel(*(const Arguments*)arguments); }, sizeof(Arguments)};
}

#define EXPORT(kernel) extern "C" const Entry entry_##kernel = entry_of<kernel>(kernel);
