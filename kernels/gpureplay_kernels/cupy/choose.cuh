// Counter-based random numbers, and the rows that they pick.
#pragma once

#include "tree.cuh"

DEVICE u64 mix(u64 word) {
    word = (word ^ word >> 30) * MIX_A;
    word = (word ^ word >> 27) * MIX_B;
    return word ^ word >> 31;
}

DEVICE u64 random_key(const Ring& ring, u64 draws) { return mix(mix(ring.header[SEED]) + draws * GOLDEN); }
DEVICE u64 random_word(u64 key, i64 index) { return mix(key + (u64)(index + 2) * GOLDEN); }
DEVICE double random_unit(u64 key, i64 index) { return (random_word(key, index) >> 11) * 0x1p-53; }

DEVICE i64 random_below(u64 key, i64 index, i64 bound) {
    return lesser((i64)(random_unit(key, index) * bound), bound - 1);
}

// Uniform below `total`. With `distinct`, place `index` of a shuffle, whose rounds each swap random mirror images.
DEVICE i64 random_rank(u64 key, i64 index, i64 total, bool distinct) {
    if (!distinct) return random_below(key, index, total);
#pragma unroll 4
    for (int round = 0; round < SHUFFLE_ROUNDS; ++round) {
        i64 partner = random_below(key, round, total) - index;
        if (partner < 0) partner += total;
        if (random_word(random_word(key, round), greater(index, partner)) >> 63) index = partner;
    }
    return index;
}

DEVICE Row choose_uniform(const Ring& ring, u64 key, i64 index, i64 count, bool distinct) {
    const i64 total = cursor(ring, LIVE_SUM, ring.envs - 1), even = ring.header[EVEN_ROWS];
    if (total < (distinct ? count : 1)) return {0, 0, false};
    const i64 rank = random_rank(key, index, total, distinct);
    i64 env = even ? rank / even : 0;
    for (i64 span = even ? 1 : ring.envs; span > 1; span -= span / 2)
        if (cursor(ring, LIVE_SUM, env + span / 2 - 1) <= rank) env += span / 2;
    return {env, cursor(ring, HEAD, env) - cursor(ring, LIVE_SUM, env) + rank, true};
}

// A keyed permutation of [0, count): a bijection of the next power of two, walked until it is in range.
// The turn after it makes every position exactly equally likely to hold each stratum. Batches have fewer
// than 2 ** 31 entries, so 32 bits hold all that matter.
DEVICE unsigned stratum_of(u64 key, unsigned index, unsigned count) {
    const int bits = 32 - __clz((count - 1) | 1);
    const u64 salt = random_word(key, -2) >> 1;
    unsigned stratum = index;
    do {
        for (int round = 0; round < SCRAMBLE_ROUNDS; ++round) {
            stratum = (stratum * SCRAMBLE_ODD + (unsigned)(salt >> 20 * round)) & ((1u << bits) - 1);
            stratum ^= stratum >> (bits + 1) / 2;
        }
    } while (stratum >= count);
    stratum += random_below(key, -1, count);
    return stratum < count ? stratum : stratum - count;
}

// By a team, for index < count. The mass is 0 only if there were too few to draw.
DEVICE Row choose_by_mass(const Ring& ring, u64 key, i64 index, i64 count, bool distinct, double& mass) {
    const double total = team_sum(fold<Total>(share_of(ring.tree, 0)));
    if (distinct && total < count) return {0, 0, false};
    const double target = ring.prioritized ? (stratum_of(key, index, count) + random_unit(key, index)) * (total / count)
                                           : random_rank(key, index, (i64)total, distinct);
    const i64 slot = search(ring, target);
    const bool windows = ring.boundary != NO_WINDOWS;
    const i64 stride = windows ? ring.rows : ring.envs, major = slot / stride, minor = slot - major * stride;
    const i64 env = windows ? major : minor, phase = windows ? minor : major, tail = cursor(ring, TAIL, env);
    const i64 ahead = phase - tail % ring.rows;
    mass = ring.tree[ring.leaves_at + slot];
    return {env, tail + (ahead < 0 ? ahead + ring.rows : ahead), mass > 0};
}
