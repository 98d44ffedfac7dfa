// The instructions that move bits between registers, and between registers and memory.
#include <cstring>

#include "decoder.h"
#include "traffic.h"

namespace simulator::ptx {
namespace {

enum class Space { GLOBAL, SHARED, PARAMETER };

// An operand such as `[%rd1 + 16]`, and what is accessed there.
struct Location {
    Space space;
    Operand base, offset;
    size_t size;

    // Shared memory is never reached through a generic address, since `cvta.shared` is not known.
    Location(Statement& statement, size_t index, size_t size) : size(size) {
        const std::string name = statement.take_one({"global", "shared", "shared::cta", "param", "param::entry"});
        space = name.starts_with("shared")  ? Space::SHARED
                : name.starts_with("param") ? Space::PARAMETER
                                            : Space::GLOBAL;
        const std::vector<Operand> terms = statement.vector(index);
        base = terms.at(0), offset = terms.size() > 1 ? terms[1] : statement.assembler.operand("0");
        if (!offset.is_constant) throw Unknown{};
    }

    Address address(const Warp& warp, int lane) const {
        const Address sum = warp[base][lane] + warp[offset][lane];
        return space == Space::GLOBAL ? sum : uint32_t(sum);
    }

    // Whether every lane has the same address. The offset is always a constant.
    bool is_uniform(const Warp& warp) const {
        uint64_t differences = 0;
        for (const uint64_t word : warp[base]) differences |= word ^ warp[base][0];
        return !differences;
    }

    char* bytes(Warp& warp, Address address, bool writes) const {
        Block& block = warp.block;
        if (address & (size - 1)) throw Fault("misaligned access");
        if (space == Space::GLOBAL) {
            if (block.launch.starts_early && !warp.has_waited)
                throw Fault("it starts early, and touches memory before it has waited for the kernel ahead");
            return block.footprint.touch(address, size, writes);
        }
        if (space == Space::SHARED && address + size <= block.shared.size()) return &block.shared[address];
        if (space == Space::PARAMETER && address + size <= block.launch.arguments.size() && !writes)
            return const_cast<char*>(&block.launch.arguments[address]);
        throw Fault("access past the end of shared memory or of the arguments");
    }

    Races& races(Warp& warp) const {
        return space == Space::SHARED ? warp.block.shared_races : warp.block.global_races;
    }
};

template <class Visit>
void for_each_lane(Mask mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

// Hints to the cache change no result.
void take_hints(Statement& statement) {
    while (!statement.take_one({"nc", "ca", "cg", "cs", "wb", "L1::evict_first", "L1::evict_last"}).empty()) {
    }
    if (statement.take("L2::cache_hint")) statement.operands.pop_back();
}

// A load of one element, or of a vector of them. A volatile one is meant to race, and is not checked.
template <class Element>
Execute load(const Location& location, const std::vector<Operand>& items, bool is_checked) {
    return [=](Warp& warp, Mask mask) {
        const auto fetch = [&](int lane) {
            const Address address = location.address(warp, lane);
            const char* bytes = location.bytes(warp, address, false);
            if (location.space == Space::GLOBAL) count_load(address, location.size);
            for (size_t offset = 0; is_checked && offset < location.size; offset += sizeof(Element))
                location.races(warp).read(address + offset, warp.accessor(lane));
            return reinterpret_cast<const Element*>(bytes);
        };
        // Most loads are of one address by the whole warp. Two lanes then stand for all of them.
        if (mask == ALL_LANES && location.is_uniform(warp)) {
            const Element* element = (fetch(0), fetch(1));
            for (const Operand item : items) warp.registers[item.index].fill(*element++);
            return;
        }
        for_each_lane(mask, [&](int lane) {
            const Element* element = fetch(lane);
            for (const Operand item : items) warp.registers[item.index][lane] = *element++;
        });
    };
}

template <class Element>
Execute store(const Location& location, const std::vector<Operand>& items, bool is_checked) {
    return [=](Warp& warp, Mask mask) {
        for_each_lane(mask, [&](int lane) {
            Address address = location.address(warp, lane);
            Element* element = reinterpret_cast<Element*>(location.bytes(warp, address, true));
            for (const Operand item : items) {
                const Element value = warp[item][lane];
                const bool changes = std::exchange(*element++, value) != value;
                if (is_checked) location.races(warp).write(address, warp.accessor(lane), changes);
                address += sizeof(Element);
            }
        });
    };
}

template <class Element>
Instruction transfer(Statement& statement) {
    const bool stores = statement.name == "st", is_volatile = statement.take("volatile");
    take_hints(statement);
    const std::vector<Operand> items = statement.vector(stores);
    if (items.size() != (statement.take("v2") ? 2u : statement.take("v4") ? 4u : 1u)) throw Unknown{};
    const Location location(statement, !stores, items.size() * sizeof(Element));
    const bool is_checked = !is_volatile && location.space != Space::PARAMETER;
    return {Instruction::NEXT, (stores ? store<Element> : load<Element>)(location, items, is_checked)};
}

Instruction load_or_store(Statement& statement) {
    const Type type = statement.take_type();
    const bool is_signed = type.kind == 's';
    if (type.bits == 8) return is_signed ? transfer<int8_t>(statement) : transfer<uint8_t>(statement);
    if (type.bits == 16) return is_signed ? transfer<int16_t>(statement) : transfer<uint16_t>(statement);
    if (type.bits == 32) return is_signed ? transfer<int32_t>(statement) : transfer<uint32_t>(statement);
    return transfer<uint64_t>(statement);
}

// `red` is `atom` without a result. Threads run one at a time, so its order and scope matter only to the races.
Instruction atomic(Statement& statement) {
    if (statement.name == "red") statement.operands.insert(statement.operands.begin(), "_");
    const Type type = statement.take_type();
    const std::string order = statement.take_one({"relaxed", "acquire", "release", "acq_rel"});
    const bool arrives = statement.take_one({"cta", "gpu", "sys"}) != "cta" && order == "acq_rel";
    const std::string operation = statement.take_one({"add", "and", "or", "xor", "min", "max", "exch", "cas"});
    if (operation.empty() || !type.is_integer()) throw Unknown{};
    const Location location(statement, 1, type.bits / 8);
    const Operand result = statement.operand(0), given = statement.operand(2);
    const Operand replacement = statement.operand(operation == "cas" ? 3 : 2);

    return {Instruction::NEXT, [=](Warp& warp, Mask mask) {
        const auto widened = [&](uint64_t word) { return extended(word, type.bits, type.kind == 's'); };
        for_each_lane(mask, [&](int lane) {
            const Address address = location.address(warp, lane);
            char* bytes = location.bytes(warp, address, true);
            uint64_t old = 0, value = widened(warp[given][lane]);
            std::memcpy(&old, bytes, location.size);
            old = widened(old);
            const bool is_less = type.kind == 's' ? int64_t(value) < int64_t(old) : value < old;
            if (operation == "add") value += old;
            if (operation == "and") value &= old;
            if (operation == "or") value |= old;
            if (operation == "xor") value ^= old;
            if (operation == "min" || operation == "max") value = is_less == (operation == "min") ? value : old;
            if (operation == "cas") value = value == old ? warp[replacement][lane] : old;
            std::memcpy(bytes, &value, location.size);
            if (widened(value) != old) location.races(warp).change_atomically(address, warp.accessor(lane));
            if (arrives) location.races(warp).arrive(address, warp.accessor(lane));
            warp.registers[result.index][lane] = old;
        });
    }};
}

// Moves 8x8 matrices of 16-bit elements, one a register. Lane 8m + r gives the address of row r of matrix m, and lane
// 4r + p holds elements 2p and 2p + 1 of that row, or with .trans of that column.
Instruction transfer_matrices(Statement& statement) {
    const bool stores = statement.name == "stmatrix", transposes = statement.take("trans");
    for (const char* required : {"sync", "aligned", "m8n8", "b16"})
        if (!statement.take(required)) throw Unknown{};
    statement.take_one({"x1", "x2", "x4"});
    const std::vector<Operand> matrices = statement.vector(stores);
    const Location location(statement, !stores, 16);

    return {Instruction::WARP_COLLECTIVE, [=](Warp& warp, Mask) {
        std::vector<Lanes> loaded(matrices.size(), Lanes{});  // A result may replace the register of an address.
        for (int giver = 0; giver < 8 * int(matrices.size()); ++giver) {
            const int matrix = giver / 8, row = giver % 8;
            const Address address = location.address(warp, giver);
            uint16_t* elements = reinterpret_cast<uint16_t*>(location.bytes(warp, address, stores));
            bool changes = false;
            for (int column = 0; column < 8; ++column) {
                const int major = transposes ? column : row, minor = transposes ? row : column;
                const int lane = 4 * major + minor / 2, shift = 16 * (minor % 2);
                const uint16_t held = warp[matrices[matrix]][lane] >> shift;
                if (stores) changes |= std::exchange(elements[column], held) != held;
                loaded[matrix][lane] |= uint64_t{elements[column]} << shift;
            }
            Races& races = location.races(warp);
            stores ? races.write(address, warp.accessor(giver), changes) : races.read(address, warp.accessor(giver));
        }
        for (size_t matrix = 0; matrix < matrices.size() && !stores; ++matrix)
            warp.write(matrices[matrix], loaded[matrix], ALL_LANES);
    }};
}

// `mov.b64 d, {a, b}` joins narrower registers, lowest first, and `mov.b64 {a, b}, d` splits one.
Instruction move(Statement& statement) {
    const Type type = statement.take_type();
    const std::vector<Operand> targets = statement.vector(0), sources = statement.vector(1);
    if (targets.size() == 1 && sources.size() == 1) return lanewise<uint64_t, uint64_t>(statement, std::identity());
    const int source_bits = type.bits / sources.size(), target_bits = type.bits / targets.size();

    return {Instruction::NEXT, [=](Warp& warp, Mask mask) {
        Lanes whole = {};
        for (size_t part = 0; part < sources.size(); ++part)
            for (int lane = 0; lane < LANES; ++lane)
                whole[lane] |= extended(warp[sources[part]][lane], source_bits, false) << part * source_bits;
        for (const Operand target : targets) {
            warp.write(target, whole, mask);
            for (uint64_t& word : whole) word >>= target_bits % 64;
        }
    }};
}

}  // namespace

std::optional<Instruction> decode_move(Statement& statement) {
    if (statement.name == "mov") return move(statement);
    if (statement.name == "cvta" && statement.take("global")) return statement.take("to"), move(statement);
    if (statement.name != "selp") return std::nullopt;
    statement.take_type();
    const auto select = [](uint64_t chosen, uint64_t otherwise, bool condition) {
        return condition ? chosen : otherwise;
    };
    return lanewise<uint64_t, uint64_t, uint64_t, bool>(statement, select);
}

std::optional<Instruction> decode_access(Statement& statement) {
    const std::string& name = statement.name;
    const bool is_argument = name == "st" && (statement.take("param") || statement.take("param::func"));
    // These only prepare the call of a failed assertion, or choose a policy for the cache.
    if (is_argument || name == "createpolicy")
        return statement.modifiers.clear(), Instruction{Instruction::NEXT, [](Warp&, Mask) {}};
    if (name == "ld" || name == "st") return load_or_store(statement);
    if (name == "atom" || name == "red") return atomic(statement);
    if (name == "ldmatrix" || name == "stmatrix") return transfer_matrices(statement);
    return std::nullopt;
}

}  // namespace simulator::ptx
