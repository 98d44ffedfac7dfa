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

DEVICE bool is_live(const Ring& ring, i64 env, i64 t) {
    const i64 head = cursor(ring, HEAD, env), tail = cursor(ring, TAIL, env);
    return tail <= t && t < head;
}

// Whether a live row is on the stride, and its span is whole or, with ENDED, its episode is over.
DEVICE bool has_its_span(const Ring& ring, i64 env, i64 t) {
    const i64 head = cursor(ring, HEAD, env), step = step_of(ring, env, t), rest = ring.span - 1;
    if (step % ring.stride) return false;
    const bool written = rest < head - t;
    // Whole, or the row to come is not of this episode.
    if (ring.short_spans == ENDED) return written || cursor(ring, NEXT_MARK, env) >> STEP_SHIFT != step + head - t;
    return written && step_of(ring, env, t + rest) == step + rest;
}

// Whether the last joined row of a live row's span is terminal. That is most often the env's newest row.
DEVICE bool ends_terminated(const Ring& ring, i64 env, i64 t) {
    const i64 step = step_of(ring, env, t);
    i64 inside = 0, outside = lesser(ring.span, cursor(ring, HEAD, env) - t);
    for (i64 probe = outside - 1; outside - inside > 1; probe = (inside + outside) / 2) {
        if (step_of(ring, env, t + probe) == step + probe) inside = probe;
        else outside = probe;
    }
    return ring.marks[slot_of(ring, env, t + inside)] & TERMINAL;
}

DEVICE bool drawable(const Ring& ring, i64 env, i64 t) {
    if (!is_live(ring, env, t)) return false;
    if (ring.short_spans == ALWAYS || has_its_span(ring, env, t)) return true;
    return ring.short_spans == TERMINATED && ends_terminated(ring, env, t);
}

// Rows from this t on are not drawable yet, and later writes do not change whether the live ones before it are.
DEVICE i64 settled(const Ring& ring, i64 env) {
    const i64 head = cursor(ring, HEAD, env);
    i64 waiting = ring.span - 1;
    if (ring.short_spans == ENDED) waiting = lesser(waiting, cursor(ring, NEXT_MARK, env) >> STEP_SHIFT);
    if (ring.short_spans == TERMINATED && head) {  // A break settles nothing, since it may be taken back.
        const i64 newest = ring.marks[slot_of(ring, env, head - 1)];
        waiting = newest & TERMINAL ? 0 : lesser(waiting, (newest >> STEP_SHIFT) + 1);
    }
    return greater(head - waiting, cursor(ring, TAIL, env));
}

// The row is real if a GET finds it: any live row, or a drawable window. Any int64 is safe.
DEVICE Row locate(const Ring& ring, i64 id) {
    if (id < 0) return {0, 0, false};
    const i64 t = id / ring.envs, env = id - t * ring.envs;
    return {env, t, is_live(ring, env, t) && (ring.boundary == NO_WINDOWS || has_its_span(ring, env, t))};
}

DEVICE bool is_drawable(const Ring& ring, i64 id) { return id >= 0 && drawable(ring, id % ring.envs, id / ring.envs); }

DEVICE i64 slot_of_id(const Ring& ring, i64 id) {
    const Row row = locate(ring, id);
    return row.real ? slot_of(ring, row.env, row.t) : -1;
}

DEVICE void record_fault(const Ring& ring, int fault) { atomicOr((u64*)ring.header + FAULTS, (u64)fault); }
