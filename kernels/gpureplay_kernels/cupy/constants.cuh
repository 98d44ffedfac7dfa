// Constants and argument types of the kernels. No header is included: NVRTC comes with none.
#pragma once

#define DEVICE static __device__ __forceinline__
// A kernel takes one struct. Its fields are 8 bytes each, and launch.py packs them by name.
#define KERNEL extern "C" __global__ __launch_bounds__(BLOCK, 2) void
// Copies leave registers for four blocks on a multiprocessor, which keeps enough loads in flight.
#define COPY_KERNEL extern "C" __global__ __launch_bounds__(BLOCK, 4) void

typedef long long i64;
typedef unsigned long long u64;

// As in layout.py, which says what they mean.
constexpr int FIRST_ROW = 0, LAST_ROW = 1, OBS_FRAMES = 2, NEXT_FRAMES = 3, READ_LANES = 4;
constexpr int SEED = 0, DRAWS = 1, FAULTS = 2, WARNED_OF_SPARE = 3, EVEN_ROWS = 4, JUMPS = 5, FOLLOWS = 6;
constexpr int ALPHA = 0, EPS = 1, LARGEST = 2, SMALLEST = 3;
constexpr int HEAD = 0, TAIL = 1, FLOOR = 2, FRAME_HEAD = 3, NEXT_MARK = 4, LIVE_SUM = 5, KEPT_AT = 6;
constexpr int FIRST = 1, TERMINAL = 2, JUMP = 4, COMPARED = 8, STEP_SHIFT = 4;
constexpr int BAD_PRIORITY = 1, NOTHING_TO_DRAW = 2, FRAMES_SHORT = 4;
constexpr int NO_WINDOWS = 0, CROSS = 3, ALWAYS = 0, ENDED = 1, TERMINATED = 2;
constexpr int DRAW = 0, GET = 1, AMONG = 2, BY_EPISODE = 3, AMONG_TRIES = 64;
constexpr int LISTED = 0, BEGUN = 2, OLDEST = 3, EPISODES = 4, EPISODE_SUM = 5, BAND_SUM = 6, TOTAL = 7, LIST_WORDS = 8;
constexpr int VERBATIM = 0, LOOKUP = 1, FLOAT16 = 2, BFLOAT16 = 3, FLOAT32 = 4, SIGNED = 5, UNSIGNED = 6;
constexpr int COUNT_BITS = 21;
constexpr double MAX_LOG2_MASS = 900;
constexpr u64 GOLDEN = 0x9E3779B97F4A7C15, MIX_A = 0xBF58476D1CE4E5B9, MIX_B = 0x94D049BB133111EB;
constexpr int SCRAMBLE_ODD = 0x2C1B3C6D, SCRAMBLE_ROUNDS = 3, SHUFFLE_ROUNDS = 32;
constexpr int FUTURE = 0, FINAL = 1, EPISODE = 2, GOALS_AT = -1073741824;

// As in images.py.
constexpr int STREAMS_AT = -3, SHARED = 0, MOVE = 0, SPLIT = 1, HALF = 0, BRAIN = 1, SINGLE = 2, DOUBLE = 3, BYTE = 4;

// As in geometry.py.
constexpr int BLOCK = 256, FAN_BITS = 5, STAGED_WORDS = 5, PLAN_GAP = 2, MARK = 1, DIFFERS = 9, PLACED_ENVS = 16;
constexpr int MOST_MINIMA = 1024, READS = 0, WRITES = 1;

// As in offsets.py.
constexpr int STEPS_BACK = 0, STEPS_AHEAD = 1, PLACES = 2, PADS_ZEROS = 3, PLACES_AT = 4, COLUMNS_AT = 5;
constexpr int OWN_PLACES = 0, OWN_START = 1, COLUMN_WORDS = 2;
constexpr int PLACE_STEP = 0, KEY_START = 1, KEY_PLACES = 2, PLACE_WORDS = 3;

// As in launch.py, table.py and ring.py.
constexpr int FEW_COLUMNS = 32, POINTED = 500, TILE_BITS = 10, SPAN_BITS_WIDTH = 4, TEAM = 8, IMAGE_DEPTH = 12;
constexpr u64 UNENCODED = 0x4000000000000000;

// The other lanes of a write's plan: how many of each stack's last frames to write; where each stack
// begins in the frame ring; and how many frames obs appends. Then the bits of a DIFFERS lane.
constexpr int OBS_WRITTEN = 4, NEXT_WRITTEN = 5, OBS_AT = 6, NEXT_AT = 7, OBS_APPENDED = 8;
constexpr int OBS_DIFFERS = 1, NEXT_DIFFERS = 2, ID_DIFFERS = 4;

// The contract's state, and the layout. `stack` is 0 without frames.
struct Ring {
    i64* header;
    double* float_state;
    i64* cursors;
    i64* marks;
    i64* stacks;
    float* priorities;
    double* tree;
    double* min_tree;
    unsigned* last_writer;  // for each slot, 0 between calls: which duplicate of an id came last
    u64* counters;          // 0 between calls: those of gpu/encoding.py
    unsigned* arrivals;     // 0 between launches: the counters of `is_last_to_arrive`
    i64 envs, rows, boundary, length, stride, prioritized, has_tree, has_min_tree;
    i64 depth, leaves_at, frame_length, span, short_spans, has_horizon;
    i64 stack, stacked, zero_padding, has_next, overlap, compares_early;
};

// Every kernel calls this before it touches memory. From sm_90 on it may have started before the kernel ahead
// of it ended, so it waits for that one, and then lets the next start early in turn.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A float64 that is read when the kernel runs. `bits` is its value, or with an address its size there.
DEVICE double scalar(const void* address, i64 bits) {
    if (!address) return __longlong_as_double(bits);
    return bits == 4 ? *(const float*)address : *(const double*)address;
}

DEVICE i64 lesser(i64 left, i64 right) { return left < right ? left : right; }
DEVICE i64 greater(i64 left, i64 right) { return left > right ? left : right; }
DEVICE i64 blocks_for(i64 count) { return (count + (BLOCK - 1)) / BLOCK; }
