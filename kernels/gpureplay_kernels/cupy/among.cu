// Picks the ids of a draw among given ones, as layout.py says. `draw` then plans them as it would those of a GET.
#include "choose.cuh"

// The id at this place, or -1.
DEVICE i64 if_drawable(const Ring& ring, const i64* given, i64 place, bool valid) {
    const i64 id = valid ? given[place] : -1;
    return is_drawable(ring, id) ? id : -1;
}

struct Pick {
    i64* ids;
    const i64* given;
    i64* scratch;
    i64 count, given_count;
    Ring ring;
};

// By the whole block. One pass counts the drawable ids, and a second finds each entry's.
DEVICE i64 pick_by_rank(const Pick& call, u64 key, i64 word) {
    i64* kept = call.scratch + (i64)blockIdx.x * BLOCK;
    i64 own = 0, picked = -1;
    for (i64 place = threadIdx.x; place < call.given_count; place += BLOCK)
        own += if_drawable(call.ring, call.given, place, true) >= 0;
    const i64 total = scan<Sum>(own).total;
    i64 rank = random_below(key, word, greater(total, 1));
    for (i64 start = 0; total && start < call.given_count; start += BLOCK) {
        const i64 place = start + threadIdx.x, id = if_drawable(call.ring, call.given, place, place < call.given_count);
        const Scanned live = scan<Sum>(id >= 0);  // Its barriers also keep these stores behind the previous loads.
        if (id >= 0) kept[live.before] = id;
        __syncthreads();
        if (0 <= rank && rank < live.total) picked = kept[rank];
        rank -= live.total;
    }
    return picked;
}

// A block fills BLOCK of the `count` ids, with -1 if none of the given is drawable.
KERNEL pick(const Pick call) {
    wait_for_previous_kernel();
    const u64 key = random_key(call.ring, call.ring.header[DRAWS]);
    const i64 index = (i64)blockIdx.x * BLOCK + threadIdx.x;
    const bool valid = index < call.count;
    i64 picked = -1;
    for (int tries = 0; valid && picked < 0 && tries < AMONG_TRIES; ++tries) {
        const i64 place = random_below(key, tries * call.count + index, call.given_count);
        picked = if_drawable(call.ring, call.given, place, true);
    }
    if (__syncthreads_or(valid && picked < 0)) {
        const i64 by_rank = pick_by_rank(call, key, AMONG_TRIES * call.count + index);
        if (picked < 0) picked = by_rank;
    }
    if (valid) call.ids[index] = picked;
}

struct PickDistinct {
    i64* ids;
    const i64* given;
    i64* scratch;
    i64 count, given_count;
    i64 tallies;
    Ring ring;
};

// The id at this thread's place of the shuffle, or -1.
DEVICE i64 shuffled(const PickDistinct& call, u64 key, i64 start) {
    const i64 place = start + threadIdx.x;
    const i64 rank = random_rank(key, lesser(place, call.given_count - 1), call.given_count, true);
    return if_drawable(call.ring, call.given, rank, place < call.given_count);
}

// A block has BLOCK places of the shuffle, and the last all the rest. It ends `ids` with -1 if too few are live.
// If there are several blocks, a launch with `tallies` first leaves in `scratch` how many drawable ids each has.
KERNEL pick_distinct(const PickDistinct call) {
    wait_for_previous_kernel();
    const u64 key = random_key(call.ring, call.ring.header[DRAWS]);
    i64 start = (i64)blockIdx.x * BLOCK, found = 0;
    if (call.tallies) {
        const i64 total = scan<Sum>(shuffled(call, key, start) >= 0).total;
        if (threadIdx.x == 0) call.scratch[blockIdx.x] = total;
        return;
    }
    for (i64 other = threadIdx.x; other < blockIdx.x; other += BLOCK) found += call.scratch[other];
    found = scan<Sum>(found).total;
    const bool is_last = blockIdx.x + 1 == gridDim.x;
    const i64 stop = is_last ? call.given_count : start + BLOCK;
    for (; found < call.count && start < stop; start += BLOCK) {
        const i64 id = shuffled(call, key, start);
        const Scanned live = scan<Sum>(id >= 0);
        if (id >= 0 && found + live.before < call.count) call.ids[found + live.before] = id;
        found += live.total;
    }
    if (is_last && found < call.count && threadIdx.x == 0) call.ids[call.count - 1] = -1;
}
