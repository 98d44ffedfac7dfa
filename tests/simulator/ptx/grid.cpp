// Runs a launch: its blocks one at a time in shuffled order, and each block's warps in turn from barrier to barrier.
#include <numeric>
#include <random>

#include "../device/calls.h"
#include "warp.h"

namespace simulator::ptx {
namespace {

constexpr size_t MOST_ARGUMENT_BYTES = 4096, EXITED = SIZE_MAX;

// The simulator's lock keeps launches apart, so they share these.
std::minstd_rand shuffler;
uint64_t blocks_run = 0;
auto &global_races = *new Races, &shared_races = *new Races;
auto& register_file = *new std::vector<Lanes>;

// Lanes that reach the same instruction go on together.
void add_path(Warp& warp, size_t next, Mask lanes) {
    for (Path& path : warp.paths)
        if (path.next == next && lanes) {
            path.lanes |= std::exchange(lanes, 0);
            path.awaits_others = false;
        }
    if (lanes) warp.paths.push_back({next, lanes});
}

// The earliest path goes first, so that the lanes of a branch meet again where it ends.
Path take_earliest_path(Warp& warp) {
    const auto rank = [](const Path& path) { return std::pair(path.awaits_others, path.next); };
    const auto earliest = std::ranges::min_element(warp.paths, {}, rank);
    const Path path = *earliest;
    if (path.awaits_others) throw Fault("a warp's lanes diverge at a barrier or a collective instruction");
    warp.paths.erase(earliest);
    return path;
}

// Runs a path until it splits, ends or meets another. Returns the barrier that the whole warp has reached, if it has.
std::optional<size_t> run_path(Warp& warp, const Path& path) {
    const std::vector<Instruction>& instructions = warp.block.launch.kernel->instructions;
    size_t meeting = instructions.size();
    for (const Path& other : warp.paths)
        if (other.next > path.next) meeting = std::min(meeting, other.next);

    for (size_t at = path.next; at < meeting; ++at) {
        const Instruction& instruction = *(warp.instruction = &instructions[at]);
        Mask active = path.lanes;
        if (instruction.guard)
            active &= warp.where(*instruction.guard) ^ (instruction.is_guard_negated ? ALL_LANES : 0);
        if (!active) continue;
        if (instruction.flow == Instruction::NEXT) {
            instruction.execute(warp, active);
        } else if (instruction.flow == Instruction::BRANCH || instruction.flow == Instruction::EXIT) {
            if (instruction.flow == Instruction::BRANCH) add_path(warp, instruction.target, active);
            add_path(warp, at + 1, path.lanes & ~active);
            return std::nullopt;
        } else if (active != ALL_LANES) {
            warp.paths.push_back({at, path.lanes, true});
            return std::nullopt;
        } else {
            ++warp.collectives;
            if (instruction.execute) instruction.execute(warp, active);
            ++warp.collectives;
            if (instruction.flow == Instruction::BARRIER) return add_path(warp, at + 1, active), at;
        }
    }
    add_path(warp, meeting, path.lanes);
    return std::nullopt;
}

// Returns the barrier at which the warp has stopped, or EXITED.
size_t run_warp(Warp& warp) {
    try {
        while (!warp.paths.empty())
            if (const auto barrier = run_path(warp, take_earliest_path(warp))) return *barrier;
        return EXITED;
    } catch (const Fault& fault) {
        throw Fault(std::string(fault.what()) + ", at " + warp.instruction->description);
    }
}

Warp start_warp(Block& block, int index, uint64_t place) {
    const Launch& launch = block.launch;
    Lanes* registers = &register_file[size_t(index) * launch.kernel->registers];
    std::iota(registers[THREAD].begin(), registers[THREAD].end(), index * LANES);
    std::iota(registers[LANE].begin(), registers[LANE].end(), 0);
    registers[THREADS].fill(launch.threads);
    for (int axis = 0; axis < 3; place /= launch.grid[axis++]) {
        registers[BLOCK + axis].fill(place % launch.grid[axis]);
        registers[BLOCKS + axis].fill(launch.grid[axis]);
    }
    return {block, index, registers, launch.kernel->constants.data(), {{0, ALL_LANES}}};
}

// Returns whether the block has waited for the kernel ahead.
bool run_block(Block& block, uint64_t place) {
    block.number = ++blocks_run;
    shared_races.forget_before(block.number);
    std::ranges::fill(block.shared, char(0xCD));
    std::vector<Warp> warps;
    for (unsigned index = 0; index < block.launch.threads / LANES; ++index)
        warps.push_back(start_warp(block, index, place));

    std::vector<size_t> order(warps.size()), stops(warps.size());
    std::iota(order.begin(), order.end(), 0);
    do {
        block.votes[++block.barriers % 2] = 0;
        std::ranges::shuffle(order, shuffler);
        for (const size_t index : order) stops[index] = run_warp(warps[index]);
        if (std::ranges::min(stops) != std::ranges::max(stops))
            throw Fault(
                "a block's warps diverge at " + block.launch.kernel->instructions[std::ranges::min(stops)].description
            );
    } while (stops[0] != EXITED);
    return std::ranges::any_of(warps, &Warp::has_waited);
}

}  // namespace

void check_limits(const Launch& launch) {
    const Kernel& kernel = *launch.kernel;
    const auto require = [&](bool holds, const char* what) {
        if (!holds) throw Error(INVALID_VALUE, "the launch of " + kernel.name + " has " + what);
    };
    require(
        launch.blocks() && launch.grid[0] <= INT32_MAX && (launch.grid[1] | launch.grid[2]) <= 65535, "no such grid"
    );
    require(kernel.least_threads <= launch.threads && launch.threads <= kernel.most_threads, "the wrong block size");
    require(launch.threads % LANES == 0, "a warp that is not full");
    require(kernel.static_shared_bytes + launch.dynamic_shared_bytes <= SHARED_BYTES, "too much shared memory");
    require(launch.arguments.size() <= MOST_ARGUMENT_BYTES, "too many bytes of arguments");
}

void run(const Launch& launch, Footprint& footprint) {
    const Kernel& kernel = *launch.kernel;
    register_file.resize(std::max<size_t>(register_file.size(), launch.threads / LANES * kernel.registers));
    global_races.forget_before(blocks_run + 1);
    const size_t shared_bytes = kernel.static_shared_bytes + launch.dynamic_shared_bytes;
    Block block{launch, footprint, global_races, shared_races, std::vector<char>(shared_bytes)};

    std::vector<uint64_t> places(launch.blocks());
    std::iota(places.begin(), places.end(), 0);
    std::ranges::shuffle(places, shuffler);
    bool has_waited = false;
    for (const uint64_t place : places) has_waited |= run_block(block, place);
    // The next kernel waits only for this one, so it would overtake the one ahead.
    if (launch.starts_early && !has_waited) throw Fault("it starts early, and never waits for the kernel ahead");
}

}  // namespace simulator::ptx
