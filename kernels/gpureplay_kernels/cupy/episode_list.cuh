// The list of the episodes that have something to draw, which layout.py describes, and a draw of an episode first.
#pragma once

#include "choose.cuh"

DEVICE i64& list_word(i64* listed, const Ring& ring, int word, i64 env) { return listed[word * ring.envs + env]; }

// For one that is less than a lap too far.
DEVICE i64 list_place(const Ring& ring, i64 place) { return place > ring.rows ? place - ring.rows - 1 : place; }

struct ListItem {
    i64 first, before;
};

DEVICE ListItem& list_item(i64* listed, const Ring& ring, i64 env, i64 place) {
    return ((ListItem*)(listed + LIST_WORDS * ring.envs))[list_place(ring, place) * ring.envs + env];
}

struct Episode {
    i64 first, rows;  // Its first drawable t, and the count of them.
};

DEVICE Episode episode_at(i64* listed, const Ring& ring, i64 env, i64 place) {
    const ListItem item = list_item(listed, ring, env, place);
    return {item.first, list_item(listed, ring, env, place + 1).before - item.before};
}

// With those of the env itself.
DEVICE i64 episodes_up_to(i64* listed, int band_bits, const Ring& ring, i64 env) {
    return list_word(listed, ring, BAND_SUM, env >> band_bits) + list_word(listed, ring, EPISODE_SUM, env);
}

DEVICE Row choose_by_episode(i64* listed, int band_bits, const Ring& ring, u64 key, i64 index, i64 count) {
    const i64 total = list_word(listed, ring, TOTAL, 0);
    if (!total) return {0, 0, false};
    const i64 rank = random_below(key, index, total);
    i64 env = 0;
    for (i64 span = ring.envs; span > 1; span -= span / 2)
        if (episodes_up_to(listed, band_bits, ring, env + span / 2 - 1) <= rank) env += span / 2;
    const i64 end = list_word(listed, ring, OLDEST, env) + list_word(listed, ring, EPISODES, env);
    const Episode episode = episode_at(listed, ring, env, end - episodes_up_to(listed, band_bits, ring, env) + rank);
    return {env, episode.first + random_below(key, count + index, episode.rows) * ring.stride, true};
}
