// The instructions in which threads meet: shuffles, votes, reductions and barriers.
#include <numeric>

#include "decoder.h"

namespace simulator::ptx {
namespace {

// Its last operand names the lanes that take part, which must be all.
Instruction of_whole_warp(Statement& statement, Execute execute) {
    if (!statement.take("sync")) throw Unknown{};
    const Operand members = statement.operand(statement.operands.size() - 1);
    return {Instruction::WARP_COLLECTIVE, [=](Warp& warp, Mask mask) {
        for (const uint64_t named : warp[members])
            if (Mask(named) != ALL_LANES) throw Fault("the simulator knows only collectives of a whole warp");
        if (execute) execute(warp, mask);
    }};
}

// The control operand holds the last lane that may be read, and from bit 8 on the bits that number a warp's segments.
// A lane whose source is out of range keeps its own value.
Instruction shuffle(Statement& statement) {
    const std::string mode = statement.take_one({"up", "down", "bfly", "idx"});
    if (mode.empty() || !statement.take("b32")) throw Unknown{};
    const std::vector<Operand> targets = statement.vector(0);
    const Operand offered = statement.operand(1), distance = statement.operand(2), control = statement.operand(3);

    return of_whole_warp(statement, [=, kind = mode[0]](Warp& warp, Mask mask) {
        Lanes results[2];  // These are the values, and whether each source was in range.
        for (int lane = 0; lane < LANES; ++lane) {
            const int by = warp[distance][lane] % LANES, segments = (warp[control][lane] >> 8) % LANES;
            const int first = lane & segments, bound = first | (warp[control][lane] % LANES & ~segments);
            const int source = kind == 'u'   ? lane - by
                               : kind == 'd' ? lane + by
                               : kind == 'b' ? lane ^ by
                                             : first | (by & ~segments);
            results[1][lane] = kind == 'u' ? source >= bound : source <= bound;
            results[0][lane] = warp[offered][results[1][lane] ? source : lane];
        }
        for (size_t index = 0; index < targets.size(); ++index) warp.write(targets[index], results[index], mask);
    });
}

// Gives every lane the one value that `combine` makes of the warp's.
Instruction broadcast(Statement& statement, std::function<uint64_t(const Warp&, Operand)> combine) {
    const Operand target = statement.operand(0), source = statement.operand(1);
    return of_whole_warp(statement, [=](Warp& warp, Mask) {
        warp.registers[target.index].fill(combine(warp, source));
    });
}

Instruction vote(Statement& statement) {
    statement.take_type();
    if (statement.take("ballot")) return broadcast(statement, &Warp::where);
    if (statement.take("any"))
        return broadcast(statement, [](const Warp& warp, Operand votes) { return warp.where(votes) != 0; });
    if (statement.take("all"))
        return broadcast(statement, [](const Warp& warp, Operand votes) { return warp.where(votes) == ALL_LANES; });
    throw Unknown{};
}

Instruction reduce(Statement& statement) {
    const Type type = statement.take_type();
    const auto by = [&](auto combine) {
        return broadcast(statement, [=](const Warp& warp, Operand source) {
            const auto value = [&](uint64_t word) { return int64_t(extended(word, 32, type.kind == 's')); };
            const Lanes& words = warp[source];
            return std::transform_reduce(words.begin() + 1, words.end(), value(words[0]), combine, value);
        });
    };
    if (!type.is_integer()) throw Unknown{};
    if (statement.take("add")) return by(std::plus());
    if (statement.take("and")) return by(std::bit_and());
    if (statement.take("or")) return by(std::bit_or());
    if (statement.take("xor")) return by(std::bit_xor());
    if (statement.take("min")) return by(std::ranges::min);
    if (statement.take("max")) return by(std::ranges::max);
    throw Unknown{};
}

// Only barrier 0 of the whole block is known. `bar.red.or.pred d, 0, vote` becomes two instructions: the barrier, at
// which the votes are cast, and then the reading of them. The first is spelled `bar.vote`, which PTX does not have.
Instruction barrier(Statement& statement) {
    statement.take("cta"), statement.take("aligned");
    if (statement.take("warp")) return of_whole_warp(statement, nullptr);
    if (statement.operands == std::vector<std::string>{"0"} && statement.take("sync")) return {Instruction::BARRIER};
    if (statement.take("vote"))
        return {Instruction::BARRIER, [votes = statement.operand(0)](Warp& warp, Mask) {
            warp.block.votes[warp.block.barriers % 2] += std::popcount(warp.where(votes));
        }};
    if (statement.operands.size() != 3 || !(statement.take("red") && statement.take("or") && statement.take("pred")))
        throw Unknown{};
    statement.assembler.emit("bar.vote " + statement.operands[2]);
    return {Instruction::NEXT, [target = statement.operand(0)](Warp& warp, Mask) {
        warp.registers[target.index].fill(warp.block.votes[(warp.block.barriers - 1) % 2] != 0);
    }};
}

// Kernels never overlap here, so letting the next one start does nothing.
Instruction control_dependencies(Statement& statement) {
    const bool waits = statement.take_one({"wait", "launch_dependents"}) == "wait";
    return {Instruction::NEXT, [=](Warp& warp, Mask) { warp.has_waited |= waits; }};
}

}  // namespace

std::optional<Instruction> decode_collective(Statement& statement) {
    const std::string& name = statement.name;
    if (name == "shfl") return shuffle(statement);
    if (name == "vote") return vote(statement);
    if (name == "redux") return reduce(statement);
    if (name == "bar" || name == "barrier") return barrier(statement);
    if (name == "griddepcontrol") return control_dependencies(statement);
    return std::nullopt;
}

}  // namespace simulator::ptx
