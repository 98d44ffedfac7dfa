// Where a row is, and whether it can be drawn.
#pragma once

#include "constants.cuh"

struct Row {
    i64 env, t;
    bool real;
};

DEVICE i64& cursor(const Ring& ring, int word, i64 env) { return ring.cursors[word * ring.envs + env]; }

// For t >= 0.
DEVICE i64 slot_of(const Ring& ring, i64 env, i64 t) {
    const i64 phase = t % ring.rows;
    return ring.boundary == NO_WINDOWS ? phase * ring.envs + env : env * ring.rows + phase;
}

DEVICE i64 step_of(const Ring& ring, i64 env, i64 t) { return ring.marks[slot_of(ring, env, t)] >> STEP_SHIFT; }

DEVICE i64 frame_slot(const Ring& ring, i64 env, i64 position) {
    return position % ring.frame_length * ring.envs + env;
}

DEVICE bool drawable(const Ring& ring, i64 env, i64 t) {
    const i64 head = cursor(ring, HEAD, env), tail = cursor(ring, TAIL, env);
    if (t < tail || t >= head) return false;
    if (ring.boundary == NO_WINDOWS) return true;
    const i64 step = step_of(ring, env, t), rest = ring.length - 1;
    if (step % ring.stride) return false;
    const bool written = rest < head - t;
    // Whole, or the row to come is not of this episode.
    if (ring.boundary == PAD) return written || cursor(ring, NEXT_MARK, env) >> STEP_SHIFT != step + head - t;
    return written && step_of(ring, env, t + rest) == step + rest;
}

// Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are.
DEVICE i64 settled(const Ring& ring, i64 env) {
    i64 waiting = ring.length - 1;
    if (ring.boundary == PAD) waiting = lesser(waiting, cursor(ring, NEXT_MARK, env) >> STEP_SHIFT);
    return greater(cursor(ring, HEAD, env) - waiting, cursor(ring, TAIL, env));
}

// Any int64 is safe.
DEVICE Row locate(const Ring& ring, i64 id) {
    if (id < 0) return {0, 0, false};
    const i64 t = id / ring.envs, env = id - t * ring.envs;
    return {env, t, drawable(ring, env, t)};
}

DEVICE i64 slot_of_id(const Ring& ring, i64 id) {
    const Row row = locate(ring, id);
    return row.real ? slot_of(ring, row.env, row.t) : -1;
}

DEVICE void record_fault(const Ring& ring, int fault) { atomicOr((u64*)ring.header + FAULTS, (u64)fault); }
