// An interpreter for PTX. It runs one instruction at a time for all the lanes of a warp.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../device/memory.h"

namespace simulator::ptx {

constexpr int LANES = 32;
using Mask = uint32_t;  // It has a bit for each lane.
constexpr Mask ALL_LANES = ~Mask{0};
// A register's bits in each lane. An instruction reads as many of the low bits as its type has.
using Lanes = std::array<uint64_t, LANES>;

// These come first among a warp's registers. The grid's have one for each of three axes.
enum SpecialRegister { THREAD, LANE, THREADS, BLOCK, BLOCKS = BLOCK + 3, SPECIAL_REGISTERS = BLOCKS + 3 };

struct Operand {
    bool is_constant;
    uint32_t index;  // It counts among the kernel's constants, or among the warp's registers.
};

struct Warp;
using Execute = std::function<void(Warp&, Mask)>;

struct Instruction {
    // Every lane of the warp must reach a WARP_COLLECTIVE together, and every thread of the block a BARRIER.
    enum Flow { NEXT, BRANCH, EXIT, WARP_COLLECTIVE, BARRIER };
    Flow flow = NEXT;
    Execute execute = nullptr;
    size_t target = 0;
    std::optional<Operand> guard = std::nullopt;
    bool is_guard_negated = false;
    std::string description = "";  // It holds the text, and the line of source that it was compiled from.
};

struct Parameter {
    size_t offset, size;
};

struct Kernel {
    std::string name;
    int target = 0;  // The compute capability that it was compiled for.
    std::vector<Parameter> parameters;
    std::vector<Instruction> instructions;
    std::vector<Lanes> constants;
    uint32_t registers = SPECIAL_REGISTERS;
    size_t static_shared_bytes = 0;
    unsigned least_threads = 1, most_threads = 1024;
};

struct Launch {
    std::shared_ptr<const Kernel> kernel;
    std::array<unsigned, 3> grid;
    unsigned threads;
    size_t dynamic_shared_bytes = 0;
    bool starts_early = false;  // It may begin while the kernel ahead of it still runs.
    std::string arguments = "";

    uint64_t blocks() const { return uint64_t{grid[0]} * grid[1] * grid[2]; }
};

// Throws an Error for any instruction, modifier or operand that the interpreter does not know.
std::shared_ptr<const Kernel> parse(const std::string& module, const std::string& name);
// Throws an Error for a launch that CUDA would refuse.
void check_limits(const Launch& launch);
// Throws a Fault for a bad access, a race, or threads that do not all reach a barrier.
void run(const Launch& launch, Footprint& footprint);

}  // namespace simulator::ptx
