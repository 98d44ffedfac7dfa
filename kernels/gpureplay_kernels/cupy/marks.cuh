// What a new row's flags and breaks say of its episode.
#pragma once

#include "rows.cuh"

// As in flags.py.
struct FlagFormat {
    i64 terminated_column, terminated_bytes, terminated_bits, terminated_largest, terminated_fault;
    i64 truncated_column, truncated_bytes, truncated_bits, truncated_largest, truncated_fault;
};

struct Ending {
    bool terminated, ended;  // A row has ended if it has terminated or is truncated.
};

// The bits that make a flag true.
DEVICE i64 flag(const char* values, i64 bytes, i64 truth_bits, i64 row) {
    if (!truth_bits) return 0;  // there is no such flag
    if (bytes == 1) return values[row] & truth_bits;
    if (bytes == 2) return ((const short*)values)[row] & truth_bits;
    return (bytes == 4 ? ((const int*)values)[row] : ((const i64*)values)[row]) & truth_bits;
}

// A NaN is recorded as a fault.
DEVICE Ending read_flags(const Ring& ring, const char* const flags[2], const FlagFormat& format, i64 row) {
    const i64 termination = flag(flags[0], format.terminated_bytes, format.terminated_bits, row);
    const i64 truncation = flag(flags[1], format.truncated_bytes, format.truncated_bits, row);
    // A flag that is no float has no fault.
    const i64 nans = (termination > format.terminated_largest ? format.terminated_fault : 0) |
                     (truncation > format.truncated_largest ? format.truncated_fault : 0);
    if (nans) atomicOr((u64*)ring.header + FAULTS, (u64)nans);
    return {termination != 0, termination || truncation};
}

// The bits of the mark of a row at which the stream breaks, or 0. A flag or a call may have made it `first` already.
DEVICE int break_at(const Ring& ring, int told, bool first, i64 differs) {
    if (told & COMPARED) {
        if (told & FIRST) return told & (FIRST | JUMP);
        differs &= ring.stack ? OBS_DIFFERS : 0;  // Frames are always compared, since their storage depends on it.
    }
    if (told == FIRST || (!first && differs & ID_DIFFERS)) return FIRST;
    // Without next_obs, a stack that has not moved on by one frame says nothing of episodes.
    const bool jumps = told & JUMP || (differs & OBS_DIFFERS && (!ring.stack || ring.has_next));
    return jumps && !first ? FIRST | JUMP : 0;
}

// A row's mark, without its step. `breaks` is from `break_at`.
DEVICE i64 new_mark(int breaks, int told, bool first, bool terminated) {
    return breaks | (told & COMPARED) | first * FIRST | terminated * TERMINAL;
}
