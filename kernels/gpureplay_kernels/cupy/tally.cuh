// What `place` sums over each of its blocks of envs, so that no block of `scatter` has to visit every env.
#pragma once

#include "rows.cuh"

struct Tally {
    i64 live, most;  // rows in all, and in the fullest env
    i64 lost;        // rows that left early, for want of frames
};

// Only a write to more than BLOCK envs keeps tallies. They fit where the scratch has room to stage FLOOR.
DEVICE Tally* tallies(i64* scratch, i64 width) { return (Tally*)(scratch + FLOOR * width); }

DEVICE Tally tally_of(const Ring& ring, i64 env, i64 head, i64 tail) {
    const i64 lost = ring.stack ? tail - greater(cursor(ring, FLOOR, env), head - ring.rows) : 0;
    return {head - tail, head - tail, lost};
}
