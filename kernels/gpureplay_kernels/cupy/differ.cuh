// Compares runs of bytes. `members` threads share a run, and each looks at its own part of it.
#pragma once

#include "copy.cuh"
#include "rows.cuh"

DEVICE u64 difference(u64 left, u64 right) { return left ^ right; }
DEVICE u64 difference(Bytes16 left, Bytes16 right) { return (left.low ^ right.low) | (left.high ^ right.high); }

template <class Word>
DEVICE bool words_differ(const char* left, const char* right, i64 bytes, int member, int members) {
    u64 found = 0;
#pragma unroll 2
    for (i64 at = member * sizeof(Word); at < bytes; at += members * sizeof(Word))
        found |= difference(word_at<Word>(left + at), word_at<Word>(right + at));
    return found != 0;
}

DEVICE bool runs_differ(const char* left, const char* right, i64 bytes, int member, int members) {
    const u64 alignment = (u64)left | (u64)right | bytes;
    if (alignment % 16 == 0) return words_differ<Bytes16>(left, right, bytes, member, members);
    if (alignment % 4 == 0) return words_differ<unsigned>(left, right, bytes, member, members);
    return words_differ<unsigned char>(left, right, bytes, member, members);
}

// The same for `bytes` of stored elements, of which either run may be yet to be encoded.
DEVICE bool runs_differ(Run left, Run right, i64 bytes, int member, int members) {
    if (!left.encoding && !right.encoding) return runs_differ(left.start, right.start, bytes, member, members);
    const int stored_bytes = (left.encoding ? left.encoding : right.encoding)->stored_bytes;
    bool differs = false;
#pragma unroll 1
    for (i64 at = member; at * stored_bytes < bytes; at += members)
        differs |= left.stored_bits(at, stored_bytes) != right.stored_bits(at, stored_bytes);
    return differs;
}

DEVICE bool is_linked(const Column& column) { return column.lane < OBS_FRAMES && column.successor >= 0; }
DEVICE i64 row_bytes(const Column& column) { return column.pieces * column.width * column.word_bytes; }

// What row t of the env should hold in the linked column `index`: the previous row's value, as it was first stored.
DEVICE const char* stored_before(const Ring& ring, const Table& table, int index, i64 env, i64 t) {
    const Column& column = table.columns[index];
    const bool is_kept = column.successor != index && cursor(ring, KEPT_AT, env) == t;
    const i64 slot = is_kept ? ring.envs * ring.rows + env : slot_of(ring, env, t - 1);
    return table.columns[column.successor].store + slot * row_bytes(column);
}
