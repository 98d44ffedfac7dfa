// What `draw` and `read_rows` both do for an entry. A `Call` is the struct of either, and `Draw` describes its members.
#pragma once

#include "episode_list.cuh"

// A column that n-step rows sum.
struct Summand {
    const float* store;
    i64 width;
};

DEVICE i64 id_of(const Ring& ring, const Row& row) { return row.real ? row.t * ring.envs + row.env : -1; }

// Also gives the entry's id.
template <class Call>
DEVICE Row choose_without_tree(const Call& call, u64 key, i64 index, i64& id) {
    if (call.mode == GET || call.mode == AMONG) {
        id = call.mode == GET ? call.given[index] : call.ids[call.count - 1] < 0 ? -1 : call.ids[index];
        return locate(call.ring, id);
    }
    const Ring& ring = call.ring;
    const Row row = call.mode == DRAW ? choose_uniform(ring, key, index, call.count, call.distinct)
                                      : choose_by_episode(call.given, call.band_bits, ring, key, index, call.count);
    id = id_of(ring, row);
    return row;
}

// Stores the next value of DRAWS. The entries of a draw are all real, or none is, which is a fault.
DEVICE void count_draw(const Ring& ring, i64* counter, i64 draws, bool real) {
    *counter = draws + real;
    if (!real) record_fault(ring, NOTHING_TO_DRAW);
}

struct Walk {
    i64 steps, last;
    double discount, total;
};

// Follows a row for up to n_step rows, and sums one element of a summand, if there is such an element.
template <class Call>
DEVICE Walk discounted_walk(const Call& call, const Row& row, i64 slot, const Summand& summand, i64 element) {
    const Ring& ring = call.ring;
    if (!row.real) return {0, -1, 0, 0};
    const i64 reach = lesser(cursor(ring, HEAD, row.env) - row.t, call.n_step), slots = ring.envs * ring.rows;
    const double gamma = scalar(call.gamma, call.gamma_bits);
    Walk walk = {0, slot, 1, 0};
    while (walk.steps < reach) {
        const i64 mark = ring.marks[slot];
        const float reward = element < summand.width ? summand.store[slot * summand.width + element] : 0;
        const double multiplier = call.step_discounts ? gamma * call.step_discounts[slot] : gamma;
        if (walk.steps && mark & FIRST) break;
        // Once the discount is 0 it stays so, whatever later steps hold.
        const double discount = mark & TERMINAL || walk.discount * gamma == 0 ? 0 : walk.discount * multiplier;
        walk = {walk.steps + 1, slot, discount, walk.discount == 0 ? walk.total : walk.total + walk.discount * reward};
        slot += slot + ring.envs < slots ? ring.envs : ring.envs - slots;
    }
    return walk;
}

// Stores the entry's discount and its n-step sums, if there is a gamma. `first` is its slot, or -1. Its threads share
// out each summand's elements, and member 0 gets the walk.
template <class Call>
DEVICE Walk store_returns(const Call& call, i64 index, const Row& row, i64 first, int member, int members) {
    Walk walk = {row.real, first, 0, 0};
    if (!call.discounts_or_first) return walk;
    for (int at = 0; at < call.summand_count; ++at) {
        float* returns = (float*)returns_of(call, at);
        const Summand summand = returns ? call.summands[at] : Summand{};
        for (i64 element = member; element < greater(summand.width, 1); element += members) {
            walk = discounted_walk(call, row, first, summand, element);
            if (element < summand.width) returns[index * summand.width + element] = walk.total;
        }
    }
    if (member == 0) ((float*)call.discounts_or_first)[index] = walk.discount;
    return walk;
}

template <class Call>
DEVICE void store_entry(const Call& call, i64 index, i64 id, i64 taken, bool real) {
    // With AMONG every block reads the last id, which is right either way.
    if (call.mode != AMONG || (id < 0 && index < call.count - 1)) call.ids[index] = id;
    call.steps[index] = taken;
    call.weights[index] = real;
    if (call.source_out) call.source_out[index] = call.source;
}
