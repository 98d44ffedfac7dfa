// Plans the places of a read's offsets. gpu/offsets.py describes the memory.
#pragma once

#include "block.cuh"
#include "copy.cuh"
#include "rows.cuh"

// How many of the `reach` live rows on that side of a row are of its episode. FIRST parts a row from the last.
// A team shares out the marks, and every thread must make the call.
DEVICE int rows_beside(const Ring& ring, const Row& row, int direction, int reach) {
    for (int passed = team_member(); passed < reach; passed += TEAM)
        if (ring.marks[slot_of(ring, row.env, row.t + (direction > 0) + direction * passed)] & FIRST) reach = passed;
    for (int distance = 1; distance < TEAM; distance *= 2)
        reach = lesser(reach, __shfl_xor_sync(WHOLE_WARP, reach, distance));
    return reach;
}

// A team shares out the entry's places, unless it is past the last entry. `steps` is the real steps of a window.
template <class Draw>
DEVICE void plan_offsets(const Draw& call, i64 index, bool stores, const Row& row, i64 steps) {
    const Ring& ring = call.ring;
    const int* offsets = call.offsets;
    i64 back = 0, ahead = steps - 1;
    if (ring.boundary == NO_WINDOWS) {
        const i64 older = row.real ? row.t - cursor(ring, TAIL, row.env) : 0;
        const i64 newer = row.real ? cursor(ring, HEAD, row.env) - 1 - row.t : 0;
        back = rows_beside(ring, row, -1, lesser(older, offsets[STEPS_BACK]));
        ahead = rows_beside(ring, row, 1, lesser(newer, offsets[STEPS_AHEAD]));
    }
    const i64 places = offsets[PLACES], rows = places * call.count;
    i64* lanes = call.plan + offsets_plan_at(call.count, call.count * ring.length);
    for (int place = team_member(); stores && place < places; place += TEAM) {
        const int* words = offsets + offsets[PLACES_AT] + place * PLACE_WORDS;
        const i64 step = words[PLACE_STEP], first = words[KEY_START], nearest = lesser(greater(step, -back), ahead);
        const i64 at = call.time_major ? place * call.count + index
                                       : first * call.count + index * words[KEY_PLACES] + place - first;
        const bool valid = row.real && nearest == step, filled = valid || (row.real && !offsets[PADS_ZEROS]);
        const i64 slot = filled ? slot_of(ring, row.env, row.t + nearest) : -1;
        call.validity[at] = valid;
        lanes[at] = slot;
        for (int stack = 0; ring.stack && stack < 2; ++stack)
            lanes[(1 + stack) * rows + at] = filled ? frame_slot(ring, row.env, ring.stacks[2 * slot + stack]) : -1;
    }
}
