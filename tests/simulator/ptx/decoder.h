// Turns the text of one instruction into a function that executes it.
#pragma once

#include <bit>
#include <cmath>
#include <map>
#include <string_view>
#include <type_traits>
#include <utility>

#include "warp.h"

namespace simulator::ptx {

// What the names in one kernel stand for.
class Assembler {
  public:
    virtual Operand operand(const std::string& text) = 0;
    // The name of a new register.
    virtual std::string temporary() = 0;
    // Decodes another instruction, which runs before this one and under the same guard.
    virtual void emit(const std::string& text) = 0;
};

// A type such as s32. Its kind is 'b', 's', 'u' or 'f', or else 'h' for bfloat16 and 'p' for a predicate.
struct Type {
    char kind;
    int bits;

    bool is_float() const { return kind == 'f' || kind == 'h'; }
    bool is_integer() const { return kind == 'b' || kind == 's' || kind == 'u'; }
};

struct Unknown {};  // Thrown for an instruction that the interpreter does not know.

// An instruction such as `add.rn.f32 d, a, b`. Decoding takes its modifiers one by one, and must leave none.
struct Statement {
    Assembler& assembler;
    std::string name;
    std::vector<std::string> modifiers, operands;

    bool take(std::string_view modifier) { return std::erase(modifiers, modifier); }
    // Whichever of the choices it has, or the empty string.
    std::string take_one(std::initializer_list<const char*> choices);
    // The last modifier.
    Type take_type();
    Operand operand(size_t index) const;
    // The items of `{a, b}`, `a|b` or `[a + b]`, or the one plain operand.
    std::vector<Operand> vector(size_t index) const;
};

// Each family returns nothing for an instruction of another.
std::optional<Instruction> decode_integer(Statement& statement);
std::optional<Instruction> decode_float(Statement& statement);
std::optional<Instruction> decode_move(Statement& statement);
std::optional<Instruction> decode_access(Statement& statement);
std::optional<Instruction> decode_collective(Statement& statement);

// A register's bits as a value, and back. Signed integers are extended to 64 bits.
template <class Value>
inline Value from_bits(uint64_t bits) {
    if constexpr (std::is_same_v<Value, bool>)
        return bits & 1;
    else if constexpr (std::is_integral_v<Value>)
        return Value(bits);
    else if constexpr (sizeof(Value) == 8)
        return std::bit_cast<Value>(bits);
    else if constexpr (sizeof(Value) == 4)
        return std::bit_cast<Value>(uint32_t(bits));
    else
        return std::bit_cast<Value>(uint16_t(bits));
}

template <class Value>
inline uint64_t to_bits(Value value) {
    if constexpr (std::is_integral_v<Value>)
        return uint64_t(value);
    else if constexpr (sizeof(Value) == 8)
        return std::bit_cast<uint64_t>(value);
    else if constexpr (sizeof(Value) == 4)
        return std::bit_cast<uint32_t>(value);
    else
        return std::bit_cast<uint16_t>(value);
}

// The instruction `target = function(sources...)`, where each lane works on its own values.
// Lanes that are not active are computed too, so the function must not trap on any input.
template <class Result, class... Sources, class Function>
Instruction lanewise(const Statement& statement, Function function) {
    if (statement.operands.size() != 1 + sizeof...(Sources)) throw Unknown{};
    return [&]<size_t... INDICES>(std::index_sequence<INDICES...>) {
        const Operand target = statement.operand(0), sources[] = {statement.operand(1 + INDICES)...};
        return Instruction{Instruction::NEXT, [=](Warp& warp, Mask mask) {
            const uint64_t* const values[] = {warp[sources[INDICES]].data()...};
            Lanes results;
            for (int lane = 0; lane < LANES; ++lane)
                results[lane] = to_bits(Result(function(from_bits<Sources>(values[INDICES][lane])...)));
            warp.write(target, results, mask);
        }};
    }(std::index_sequence_for<Sources...>{});
}

// The low `bits` of a word, extended by their sign or with zeros.
inline uint64_t extended(uint64_t word, int bits, bool is_signed) {
    const int spare = 64 - bits;
    return is_signed ? uint64_t(int64_t(word << spare) >> spare) : word << spare >> spare;
}

}  // namespace simulator::ptx
