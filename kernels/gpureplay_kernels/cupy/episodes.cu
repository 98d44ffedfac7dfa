// Numbers the episodes, finds their ends, chooses goals within them, and copies those goals into a batch.
// A row's number changes at each row that begins an episode, and may wrap.
#include "choose.cuh"
#include "copy.cuh"

// For t >= 0.
DEVICE i64 place_of(const Ring& ring, i64 env, i64 t) { return env * ring.rows + t % ring.rows; }

struct NumberEpisodes {
    unsigned* numbers;
    i64* indexed;
    i64 advance;
    i64 step_block, env_block;
    Ring ring;
};

// A block numbers the rows that `env_block` envs have gained since the last call. DRAWS moves on by `advance`.
KERNEL number_episodes(const NumberEpisodes call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const int across = call.env_block, own_step = threadIdx.x / across;
    const i64 env = (i64)blockIdx.x * across + threadIdx.x % across;
    const bool is_env = env < ring.envs;
    if (blockIdx.x == 0 && threadIdx.x == 0) ring.header[DRAWS] += call.advance;
    const i64 head = is_env ? cursor(ring, HEAD, env) : 0, tail = is_env ? cursor(ring, TAIL, env) : 0;
    i64 start = is_env ? greater(call.indexed[env], tail) : 0;
    unsigned number = start > tail ? call.numbers[place_of(ring, env, start - 1)] : 0;
    for (; __syncthreads_or(start < head); start += call.step_block) {
        const i64 t = start + own_step, begins = t < head ? ring.marks[slot_of(ring, env, t)] & FIRST : 0;
        const Scanned begun = scan<Sum>(begins, across);
        if (t < head) call.numbers[place_of(ring, env, t)] = number + begun.before + begins;
        number += begun.total;
    }
    if (is_env && own_step == 0) call.indexed[env] = head;
}

// How far the row's episode goes on, among the `rows` rows from it forward (way = 1) or back (-1).
// Probes reach four times as far each time until one leaves the episode, and then halve the gap.
DEVICE i64 reach(const unsigned* numbers, const Ring& ring, const Row& row, i64 rows, int way) {
    const unsigned own = numbers[place_of(ring, row.env, row.t)];
    i64 inside = 0, outside = rows;
    for (i64 stride = 4; outside - inside > 1; stride = lesser(4 * stride, rows)) {
        const i64 probe = lesser(inside + stride, (inside + outside) / 2);
        if (numbers[place_of(ring, row.env, row.t + way * probe)] == own) inside = probe;
        else outside = probe;
    }
    return inside;
}

DEVICE i64 rows_behind(const Ring& ring, const Row& row) { return row.t - cursor(ring, TAIL, row.env) + 1; }
DEVICE i64 rows_ahead(const Ring& ring, const Row& row) { return cursor(ring, HEAD, row.env) - row.t; }

// Unlike `locate`, it does not ask that a window can be drawn from the row.
DEVICE Row live_row(const Ring& ring, i64 id) {
    if (id < 0) return {0, 0, false};
    const i64 t = id / ring.envs, env = id - t * ring.envs;
    return {env, t, t >= cursor(ring, TAIL, env) && t < cursor(ring, HEAD, env)};
}

struct EpisodeBounds {
    const i64* ids;
    i64 *first, *last;
    bool* ended;
    const unsigned* numbers;
    i64 count;
    Ring ring;
};

KERNEL episode_bounds(const EpisodeBounds call) {
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const i64 index = (i64)blockIdx.x * BLOCK + threadIdx.x;
    if (index >= call.count) return;
    const i64 id = call.ids[index];
    const Row row = live_row(ring, id);
    const i64 back = row.real ? reach(call.numbers, ring, row, rows_behind(ring, row), -1) : 0;
    const i64 on = row.real ? reach(call.numbers, ring, row, rows_ahead(ring, row), 1) : 0;
    call.first[index] = row.real ? id - back * ring.envs : -1;
    call.last[index] = row.real ? id + on * ring.envs : -1;
    call.ended[index] = row.real && (on + 1 < rows_ahead(ring, row) || cursor(ring, NEXT_MARK, row.env) & FIRST);
}

struct ChooseGoals {
    IoColumns targets;
    const i64* ids;
    i64* goals;
    bool* chosen;  // may be null
    const unsigned* numbers;
    const void* gamma;
    i64 count, parts, strategy, gamma_bits, share_bits;
    i64 block_rows, copy_count;
    int copied[FEW_COLUMNS];  // the column that each target gets
    Ring ring;
    Table table;
};

// It is not real for an entry that gets no goal.
DEVICE Row goal_of(const ChooseGoals& call, i64 index) {
    const Ring& ring = call.ring;
    const Row row = live_row(ring, call.ids[index]);
    const u64 key = random_word(random_key(ring, ring.header[DRAWS] - 1), GOALS_AT);
    if (!row.real || random_unit(key, 2 * index + 1) >= __longlong_as_double(call.share_bits)) return {0, 0, false};
    i64 on = reach(call.numbers, ring, row, rows_ahead(ring, row), 1);
    if (call.strategy == FUTURE || call.strategy == EPISODE) {
        const i64 back = call.strategy == EPISODE ? reach(call.numbers, ring, row, rows_behind(ring, row), -1) : 0;
        on = random_below(key, 2 * index, back + on + 1) - back;
    } else if (call.strategy != FINAL) {  // the goal is k or more rows on iff 1 - u <= gamma ** k
        const double fall = log2(1 - random_unit(key, 2 * index)), rate = log2(scalar(call.gamma, call.gamma_bits));
        if (!(fall <= on * rate)) on = lesser(greater((i64)(fall / rate), 0), on);
    }
    return {row.env, row.t + on, true};
}

// `slots` has one for each of the tile's rows, of a batch of `count`. A row whose slot is -1 stays as it is.
DEVICE void copy_goals(const Tile& tile, const i64* slots, i64 count, const Ring& ring) {
    const Column& column = tile.column;
    const i64 step = column.piece_major ? 1 : column.pieces;
    const i64 first = tile.first_row * step + (column.piece_major ? tile.piece * count : tile.piece);
    const Side out = side_of(tile, tile.io_columns, column.out_word_bytes, first, step);
    const Stored stored = stored_side(tile, &ring);
    Moves moves;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
        const i64 slot = tile.inside(part) ? slots[tile.row(part)] : -1;
        moves.from[part] = stored.at(slot, tile.word(part));
        moves.to[part] = out.at(tile.row(part), tile.word(part));
        moves.read[part] = moves.written[part] = slot >= 0;
    }
    if (column.decode == VERBATIM) move(moves, tile);
    else decode(moves, tile);
}

// `parts` blocks choose the same goals for `block_rows` entries, and each copies its own part of them. So none waits
// for another. `number_episodes` has already advanced DRAWS if this is a call of its own.
KERNEL choose_goals(const ChooseGoals call) {
    __shared__ i64 slots[BLOCK];
    wait_for_previous_kernel();
    const Ring& ring = call.ring;
    const unsigned part = blockIdx.x % (unsigned)call.parts;
    const i64 first_row = blockIdx.x / (unsigned)call.parts * call.block_rows, index = first_row + threadIdx.x;
    const unsigned rows = lesser(call.count - first_row, call.block_rows);
    const Row goal = threadIdx.x < rows ? goal_of(call, index) : Row{0, 0, false};
    if (part == 0 && threadIdx.x < rows) {
        call.goals[index] = goal.real ? goal.t * ring.envs + goal.env : -1;
        if (call.chosen) call.chosen[index] = goal.real;
    }
    const i64 slot = goal.real ? slot_of(ring, goal.env, goal.t) : -1;
    for (int at = 0; at < call.copy_count; ++at) {
        const Column column = call.table.columns[call.copied[at]];
        if (part >= column.spans * column.pieces) continue;  // The whole block does.
        const bool framed = goal.real && column.lane >= OBS_FRAMES;
        const i64* position = ring.stacks + 2 * slot + (column.lane - OBS_FRAMES);
        slots[threadIdx.x] = framed ? frame_slot(ring, goal.env, *position) : slot;
        __syncthreads();
        const i64 first_word = (i64)(part % column.spans) << column.span_bits, piece = part / column.spans;
        const unsigned words = lesser(column.width - first_word, 1 << TILE_BITS);
        char* target = call.targets.carried[at];
        const Tile tile = {column, target, first_row, first_word, piece, rows, words, call.copied[at]};
        copy_goals(tile, slots, call.count, ring);
        __syncthreads();  // before the next column's slots overwrite these
    }
}
