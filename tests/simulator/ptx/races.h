// Finds two threads of one launch that use an address with nothing to order them.
//
// Within a block a barrier orders all threads, and within a warp any collective instruction does. Blocks are ordered
// only by their arrivals, which are atomic operations on one counter that both acquire and release: what a block does
// before its own comes before what a later block does after its own.
// A store that leaves the value as it was races with nothing, so threads may all store the same result.
// An element is known by its first byte, and only the latest accesses to a bounded number of them are remembered. So a
// race can be missed in a large launch, or between elements of two sizes, but none is reported that did not happen.
#pragma once

#include <unordered_map>
#include <utility>

#include "../device/errors.h"
#include "kernel.h"

namespace simulator::ptx {

struct Accessor {
    static constexpr int SEVERAL = -1;
    uint64_t block;                  // Blocks are numbered in the order in which they run, over all launches, from 1.
    uint32_t barriers, collectives;  // How many of each it has passed.
    int warp, lane;
    const Instruction* instruction;

    bool is_before(const Accessor& later) const {
        if (block != later.block) return false;
        return barriers < later.barriers ||
               (warp == later.warp && (collectives < later.collectives || lane == later.lane));
    }
};

class Races {
  public:
    // Accesses by blocks before `first_block` are over: those of earlier launches, or to another block's shared memory.
    void forget_before(uint64_t block) {
        first_block = block;
        if (!arrivals.empty()) arrivals.clear();
    }

    void arrive(Address counter, const Accessor& thread) { arrivals.try_emplace(thread.block, counter, thread); }

    void read(Address address, const Accessor& reader) {
        History& history = history_of(address);
        require_order(history.writer, reader);
        include(history.readers, reader);
    }

    void write(Address address, const Accessor& writer, bool changes_value) {
        History& history = history_of(address);
        if (!changes_value) {
            // This thread has as good a claim to the value as the one that stored it first.
            if (races(history.writer.latest, writer)) history.writer.latest.block = 0;
            return;
        }
        require_order(history.writer, writer);
        require_order(history.readers, writer);
        history.writer = {writer};
    }

    // Atomic operations may meet each other, but a plain access must come after all of them.
    void change_atomically(Address address, const Accessor& writer) { include(history_of(address).writer, writer); }

  private:
    static constexpr int BITS = 14;

    struct Arrival {
        Address counter;
        Accessor thread;
    };

    // `released` stands for the accesses of earlier blocks that came before their arrivals, and `latest` for the rest.
    struct Accesses {
        Accessor latest, released = {};
    };

    struct History {
        Address address;
        Accesses writer, readers;
    };

    History& history_of(Address address) {
        History& history = histories[address * 0x9E3779B97F4A7C15 >> (64 - BITS)];
        if (history.address != address) history = {address};
        return history;
    }

    // The arrival of its block, if the access came before that.
    const Arrival* release_of(const Accessor& access) const {
        const auto found = arrivals.find(access.block);
        return found != arrivals.end() && access.is_before(found->second.thread) ? &found->second : nullptr;
    }

    bool races(const Accessor& earlier, const Accessor& later) const {
        if (earlier.block < first_block || earlier.is_before(later)) return false;
        if (earlier.block == later.block || arrivals.empty()) return true;
        const Arrival* release = release_of(earlier);
        const auto own = arrivals.find(later.block);
        return !release || own == arrivals.end() || own->second.counter != release->counter ||
               !own->second.thread.is_before(later);
    }

    // Widens `known` to stand for `another` too. One from an earlier block stays, unless that block has released it.
    void include(Accesses& known, const Accessor& another) const {
        Accessor& latest = known.latest;
        if (latest.block < first_block || latest.is_before(another))
            latest = another;
        else if (latest.block == another.block)
            (latest.warp == another.warp ? latest.lane : latest.warp) = Accessor::SEVERAL;
        else if (release_of(latest))
            known = {another, latest};
    }

    void require_order(const Accesses& known, const Accessor& later) const {
        const Accessor& earlier = races(known.released, later) ? known.released : known.latest;
        if (!races(earlier, later)) return;
        const char* kind = earlier.block != later.block ? "race between blocks" : "missing barrier";
        throw Fault(
            std::string(kind) + ": another thread uses the same address in " + earlier.instruction->description
        );
    }

    std::vector<History> histories = std::vector<History>(1 << BITS);
    std::unordered_map<uint64_t, Arrival> arrivals;  // They are found by their blocks.
    uint64_t first_block = 1;
};

}  // namespace simulator::ptx
