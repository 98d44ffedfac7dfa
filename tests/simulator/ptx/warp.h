// What an instruction can reach while it runs.
#pragma once

#include "kernel.h"
#include "races.h"

namespace simulator::ptx {

struct Block {
    const Launch& launch;
    Footprint& footprint;
    Races &global_races, &shared_races;
    std::vector<char> shared;
    uint64_t number = 0;
    uint32_t barriers = 0;
    // The votes at a barrier go into one of these, while the other still holds those of the barrier before.
    int votes[2] = {};
};

// The lanes that are about to run the same instruction.
struct Path {
    size_t next;
    Mask lanes;
    bool awaits_others = false;
};

struct Warp {
    Block& block;
    const int index;
    Lanes* const registers;
    const Lanes* const constants;
    std::vector<Path> paths = {};  // It is empty once all lanes have exited.
    const Instruction* instruction = nullptr;
    uint32_t collectives = 0;
    bool has_waited = false;  // It has waited for the kernel ahead.

    const Lanes& operator[](Operand operand) const {
        return (operand.is_constant ? constants : registers)[operand.index];
    }

    void write(Operand target, const Lanes& values, Mask mask) {
        if (mask == ALL_LANES)
            registers[target.index] = values;
        else
            for (; mask; mask &= mask - 1) registers[target.index][__builtin_ctz(mask)] = values[__builtin_ctz(mask)];
    }

    // The lanes in which a predicate is true.
    Mask where(Operand predicate) const {
        const Lanes& values = (*this)[predicate];
        Mask mask = 0;
        for (int lane = 0; lane < LANES; ++lane) mask |= Mask(values[lane] & 1) << lane;
        return mask;
    }

    Accessor accessor(int lane) const { return {block.number, block.barriers, collectives, index, lane, instruction}; }
};

}  // namespace simulator::ptx
