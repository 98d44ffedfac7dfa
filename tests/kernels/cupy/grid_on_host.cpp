// Runs a kernel's grid on one host thread, and reports what would be a fault on a GPU.
//
// Each CUDA thread is a fiber. Blocks run in a shuffled order. So do a block's warps, each as far as it can
// go before the next starts, and a warp's lanes between exchanges. The kernels are compiled with
// sanitizers, but not linked with them: the hooks at the end of this file check each memory access.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_on_host.h"

Index threadIdx, blockIdx, gridDim;
extern "C" char __ehdr_start[], _end[];  // this library, with the fibers' stacks and shared memory

namespace {

constexpr int THREADS = 256, LANES = 32, WARPS = THREADS / LANES, STACK_BYTES = (1 << 15) + 192;
enum Stop { DONE, AT_BARRIER, AT_EXCHANGE };

struct Fiber {
    jmp_buf resume;
    Stop stop;
    int site;
};

struct Span {
    uintptr_t start, stop;
};

Fiber fibers[THREADS];
alignas(64) char stacks[THREADS][STACK_BYTES];
jmp_buf scheduler;
const Entry* entry;
alignas(16) char arguments[4096];
const Span *spans, *spans_end;  // disjoint and ascending
const char* fault;
bool started;
std::minstd_rand shuffler;
// Values are offered to one of each pair, while the other still holds the previous meeting's.
unsigned long long offered[2][LANES];
unsigned ballots[2];
int votes[2], exchanges, barriers;

void pause(Stop stop, int site) {
    Fiber& fiber = fibers[threadIdx.x];
    fiber.stop = stop;
    fiber.site = site;
    if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* message) {
    fault = message;
    started = false;  // the fibers are abandoned where they stand
    _longjmp(scheduler, 1);
}

void serve() {
    for (;;) {
        pause(DONE, 0);
        entry->call(arguments);
    }
}

void start_fiber(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, serve, 0);
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int thread) {
    threadIdx.x = thread;
    if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

bool together(int first, int count) {
    for (int thread = first + 1; thread < first + count; ++thread)
        if (fibers[thread].stop != fibers[first].stop || fibers[thread].site != fibers[first].site) return false;
    return true;
}

void run_warp(int warp) {
    do {
        ballots[++exchanges % 2] = 0;
        const unsigned odd = shuffler() | 1, turn = shuffler();
        for (int lane = 0; lane < LANES && !fault; ++lane) resume(warp * LANES + (lane * odd + turn) % LANES);
        if (!fault && !together(warp * LANES, LANES)) fault = "a warp's lanes diverge at an exchange or a barrier";
    } while (!fault && fibers[warp * LANES].stop == AT_EXCHANGE);
}

void run_block() {
    int warps[WARPS];
    std::iota(warps, warps + WARPS, 0);
    do {
        votes[++barriers % 2] = 0;
        std::shuffle(warps, warps + WARPS, shuffler);
        for (int warp : warps) run_warp(warp);
        if (!fault && !together(0, THREADS)) fault = "a block's warps diverge at a barrier";
    } while (!fault && fibers[0].stop == AT_BARRIER);
}

inline void check(const void* pointer, uintptr_t bytes) {
    const uintptr_t address = (uintptr_t)pointer;
    if (address >= (uintptr_t)__ehdr_start && address < (uintptr_t)_end) return;
    const Span* span = std::partition_point(spans, spans_end, [=](const Span& span) { return span.stop <= address; });
    if (span == spans_end || address < span->start || address + bytes > span->stop) fail("access out of bounds");
}

}  // namespace

int block_or(int vote, int site) {
    int& all = votes[barriers % 2];
    all |= vote;
    pause(AT_BARRIER, site);
    return all;
}

const unsigned long long* warp_exchange(unsigned long long own, int site) {
    unsigned long long* values = offered[exchanges % 2];
    values[threadIdx.x % LANES] = own;
    pause(AT_EXCHANGE, site);
    return values;
}

unsigned warp_ballot(bool vote, int site) {
    unsigned& all = ballots[exchanges % 2];
    all |= (unsigned)vote << threadIdx.x % LANES;
    pause(AT_EXCHANGE, site);
    return all;
}

// Returns the fault, or null.
extern "C" const char* run_grid(
    const Entry* kernel, long blocks, int threads, const char* packed, size_t bytes, const Span* allowed, long count
) {
    if (blocks < 1 || blocks >= 1l << 31 || threads != THREADS) return "CUDA has no such grid";
    if (bytes > sizeof arguments) return "the arguments are over CUDA's limit";
    if (bytes != kernel->bytes) return "the arguments are not the size of the kernel's struct";
    for (int thread = 0; thread < THREADS && !started; ++thread) start_fiber(thread);
    started = true;
    entry = kernel, spans = allowed, spans_end = allowed + count, fault = nullptr, gridDim.x = blocks;
    std::copy(packed, packed + bytes, arguments);
    std::vector<unsigned> order(blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), shuffler);
    for (long i = 0; i < blocks && !fault; ++i) {
        blockIdx.x = order[i];
        run_block();
    }
    started = !fault;
    return fault;
}

#define HOOK extern "C" __attribute__((visibility("hidden"))) void
#define HOOKS(bytes) \
    HOOK __tsan_read##bytes(void* at) { check(at, bytes); } \
    HOOK __tsan_write##bytes(void* at) { check(at, bytes); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
HOOK __tsan_read_range(void* at, uintptr_t bytes) { check(at, bytes); }
HOOK __tsan_write_range(void* at, uintptr_t bytes) { check(at, bytes); }
HOOK __tsan_func_entry(void*) {}
HOOK __tsan_func_exit() {}
HOOK __tsan_init() {}
HOOK __ubsan_handle_type_mismatch_v1(void*, void*) { fail("misaligned access"); }
