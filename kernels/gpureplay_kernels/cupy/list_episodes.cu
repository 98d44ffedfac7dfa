// Brings the list of episodes up to date.
#include "episode_list.cuh"

struct ListEpisodes {
    i64* listed;
    i64 bands;
    i64 step_block, env_block;
    Ring ring;
};

// How many of the env's episodes have left. Probes reach twice as far each time, and then halve the gap.
DEVICE i64 count_gone(i64* listed, const Ring& ring, i64 env, i64 oldest, i64 count, i64 tail) {
    i64 gone = 0, kept = count;
    while (gone < kept) {
        const i64 probe = lesser(2 * gone, (gone + kept) / 2);
        const Episode episode = episode_at(listed, ring, env, oldest + probe);
        if (episode.first + (episode.rows - 1) * ring.stride < tail) gone = probe + 1;
        else kept = probe;
    }
    return gone;
}

// A block has a band of `env_block` envs. It drops what has left them, and then lists the newly settled rows.
KERNEL list_episodes(const ListEpisodes call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    i64* listed = call.listed;
    const int across = call.env_block, own_step = threadIdx.x / across;
    const i64 env = (i64)blockIdx.x * across + threadIdx.x % across;
    const bool is_env = env < ring.envs, keeps = is_env && own_step == 0;  // One thread stores the env's words.
    i64 tail = 0, stop = 0, start = 0, begun = 0, oldest = 0, count = 0, earlier = 0, passed = 0;
    if (is_env) {
        tail = cursor(ring, TAIL, env), stop = settled(ring, env);
        oldest = list_word(listed, ring, OLDEST, env), earlier = list_word(listed, ring, EPISODES, env);
        if (list_word(listed, ring, LISTED, env) <= stop) {  // It is unless a break has been taken back.
            const i64 gone = count_gone(listed, ring, env, oldest, earlier, tail);
            oldest = list_place(ring, oldest + gone), count = earlier - gone;
            start = list_word(listed, ring, LISTED, env), begun = list_word(listed, ring, BEGUN, env);
        }
        start = greater(start, tail), passed = list_item(listed, ring, env, oldest + count).before;
    }
    __syncthreads();  // Every thread of an env must have read its words.
    if (keeps && count) {
        ListItem& item = list_item(listed, ring, env, oldest);
        const i64 skipped = item.first < tail ? (tail - item.first - 1) / ring.stride + 1 : 0;
        item = {item.first + skipped * ring.stride, item.before + skipped};
    }
    for (; __syncthreads_or(start < stop); start += call.step_block) {
        const i64 t = start + own_step, own = t < stop && ring.marks[slot_of(ring, env, t)] & FIRST ? t : -1;
        const Scanned begins = scan<Max>(own, across);
        const bool draws = t < stop && drawable(ring, env, t);
        const bool leads = draws && t - ring.stride < greater(greater(own, begins.before), greater(begun, tail));
        const Scanned drawn = scan<Sum>(draws, across), led = scan<Sum>(leads, across);
        if (leads) list_item(listed, ring, env, oldest + count + led.before) = {t, passed + drawn.before};
        begun = greater(begun, begins.total), count += led.total, passed += drawn.total;
    }
    const Scanned band = scan<Sum>(keeps ? count : 0);
    const i64 change = band.total - scan<Sum>(keeps ? earlier : 0).total;
    if (keeps) {
        list_item(listed, ring, env, oldest + count).before = passed;
        list_word(listed, ring, LISTED, env) = stop;
        list_word(listed, ring, BEGUN, env) = begun;
        list_word(listed, ring, OLDEST, env) = oldest;
        list_word(listed, ring, EPISODES, env) = count;
        list_word(listed, ring, EPISODE_SUM, env) = band.before + count;
    }
    if (!change) return;
    if (threadIdx.x == 0) atomicAdd((u64*)&list_word(listed, ring, TOTAL, 0), (u64)change);
    for (i64 later = blockIdx.x + 1 + threadIdx.x; later < call.bands; later += BLOCK)
        atomicAdd((u64*)&list_word(listed, ring, BAND_SUM, later), (u64)change);
}
