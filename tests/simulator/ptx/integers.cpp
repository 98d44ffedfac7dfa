// Arithmetic, logic and comparisons of integers and predicates, as the PTX ISA defines them.
#include "decoder.h"

namespace simulator::ptx {
namespace {

using u32 = uint32_t;
using u64 = uint64_t;

// Sums and products are taken in 64 unsigned bits, where they wrap, and are then cut to the instruction's type.
template <class Int>
Instruction multiply(Statement& statement) {
    constexpr int BITS = 8 * sizeof(Int);
    using Wide = std::conditional_t<std::is_signed_v<Int>, __int128, unsigned __int128>;
    const std::string half = statement.take_one({"lo", "hi", "wide"});
    if (half.empty()) throw Unknown{};
    if (statement.name == "mul") statement.operands.push_back("0");
    if (half == "hi")
        return lanewise<Int, Int, Int, Int>(statement, [](Int a, Int b, u64 c) {
            return u64(Wide(a) * b >> BITS) + c;
        });
    return lanewise<u64, Int, Int, u64>(statement, [](u64 a, u64 b, u64 c) { return a * b + c; });
}

template <class Int>
Instruction compare(Statement& statement) {
    const auto by = [&](auto comparison) { return lanewise<bool, Int, Int>(statement, comparison); };
    if (statement.take("eq")) return by(std::equal_to());
    if (statement.take("ne")) return by(std::not_equal_to());
    if (statement.take("lt") || statement.take("lo")) return by(std::less());
    if (statement.take("le") || statement.take("ls")) return by(std::less_equal());
    if (statement.take("gt") || statement.take("hi")) return by(std::greater());
    if (statement.take("ge") || statement.take("hs")) return by(std::greater_equal());
    throw Unknown{};
}

// The instructions whose result depends on the width or the sign of their type.
template <class Int>
Instruction typed(Statement& statement) {
    constexpr u32 BITS = 8 * sizeof(Int);
    constexpr bool IS_SIGNED = std::is_signed_v<Int>;
    const std::string& name = statement.name;
    const auto binary = [&](auto function) { return lanewise<Int, Int, Int>(statement, function); };
    // The host would trap on a divisor of 0 or -1. A GPU gives all ones for the former.
    const auto is_minus_one = [](Int b) { return IS_SIGNED && b == Int(-1); };

    if (name == "mul" || name == "mad") return multiply<Int>(statement);
    if (name == "setp") return compare<Int>(statement);
    if (name == "div")
        return binary([=](Int a, Int b) { return !b ? ~u64{0} : is_minus_one(b) ? -u64(a) : u64(a / b); });
    if (name == "rem") return binary([=](Int a, Int b) { return !b ? ~u64{0} : is_minus_one(b) ? 0 : u64(a % b); });
    if (name == "min") return binary([](Int a, Int b) { return std::min(a, b); });
    if (name == "max") return binary([](Int a, Int b) { return std::max(a, b); });
    if (name == "abs") return lanewise<Int, Int>(statement, [](Int a) { return a < 0 ? -u64(a) : u64(a); });
    if (name == "shl") return lanewise<Int, Int, u32>(statement, [](u64 a, u32 by) { return by < BITS ? a << by : 0; });
    if (name == "shr")
        return lanewise<Int, Int, u32>(statement, [](Int a, u32 by) { return by < BITS ? a >> by : a < 0 ? -1 : 0; });
    throw Unknown{};
}

u64 low_bits(u32 count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

// Each nibble of the selector picks one of the eight bytes, or with its top bit that byte's sign.
u32 permute(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int place = 0; place < 4; ++place, selector >>= 4) {
        const int8_t byte = (u64(high) << 32 | low) >> 8 * (selector & 7);
        result |= u32(uint8_t(selector & 8 ? byte >> 7 : byte)) << 8 * place;
    }
    return result;
}

// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
u32 look_up_logic(u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; ++row)
        if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

// The instructions on bit fields. They are rare enough to take their width at run time.
std::optional<Instruction> on_bits(Statement& statement, Type type) {
    const std::string& name = statement.name;
    const u32 bits = type.bits;
    const bool is_signed = type.kind == 's';
    const auto unary = [&](auto function) {
        return lanewise<u64, u64>(statement, [=](u64 a) { return function(extended(a, bits, false)); });
    };

    if (name == "popc") return unary([](u64 a) { return std::popcount(a); });
    if (name == "clz") return unary([=](u64 a) { return bits - std::bit_width(a); });
    if (name == "bfind" && !is_signed) {
        const bool gives_shift = statement.take("shiftamt");
        return unary([=](u64 a) {
            return !a ? ~u32{0} : gives_shift ? bits - std::bit_width(a) : std::bit_width(a) - 1;
        });
    }
    if (name == "brev")
        return unary([=](u64 a) {
            u64 reversed = 0;
            for (u32 bit = 0; bit < bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
            return reversed;
        });
    if (name == "bfe")
        return lanewise<u64, u64, uint8_t, uint8_t>(statement, [=](u64 a, u32 start, u32 length) -> u64 {
            if (!length) return 0;
            if (start >= bits) return is_signed ? -(a >> (bits - 1) & 1) : 0;
            return extended(a >> start, std::min(length, bits - start), is_signed);
        });
    if (name == "bfi")
        return lanewise<u64, u64, u64, uint8_t, uint8_t>(statement, [=](u64 field, u64 base, u32 start, u32 length) {
            return start < bits ? (base & ~(low_bits(length) << start)) | (field & low_bits(length)) << start : base;
        });
    if (name == "shf") {
        const std::string side = statement.take_one({"l", "r"}), beyond = statement.take_one({"wrap", "clamp"});
        const bool is_left = side == "l", wraps = beyond == "wrap";
        return lanewise<u32, u32, u32, u32>(statement, [=](u32 low, u64 high, u32 by) {
            by = wraps ? by % 32 : std::min(by, 32u);
            return (high << 32 | low) >> (is_left ? 32 - by : by);
        });
    }
    if (name == "prmt") return lanewise<u32, u32, u32, u32>(statement, permute);
    if (name == "lop3") return lanewise<u32, u32, u32, u32, u32>(statement, look_up_logic);
    return std::nullopt;
}

}  // namespace

std::optional<Instruction> decode_integer(Statement& statement) {
    const Type type = statement.take_type();
    const std::string& name = statement.name;
    if (type.is_float()) return std::nullopt;

    // The low bits of these results depend on no higher bit, so one form serves every type.
    const auto binary = [&](auto function) { return lanewise<u64, u64, u64>(statement, function); };
    if (name == "add") return binary(std::plus());
    if (name == "sub") return binary(std::minus());
    if (name == "and") return binary(std::bit_and());
    if (name == "or") return binary(std::bit_or());
    if (name == "xor") return binary(std::bit_xor());
    if (name == "not") return lanewise<u64, u64>(statement, std::bit_not());
    if (name == "neg") return lanewise<u64, u64>(statement, std::negate());

    if (const auto instruction = on_bits(statement, type)) return instruction;
    const bool is_signed = type.kind == 's';
    if (type.bits == 16) return is_signed ? typed<int16_t>(statement) : typed<uint16_t>(statement);
    if (type.bits == 32) return is_signed ? typed<int32_t>(statement) : typed<uint32_t>(statement);
    if (type.bits == 64) return is_signed ? typed<int64_t>(statement) : typed<uint64_t>(statement);
    return std::nullopt;
}

}  // namespace simulator::ptx
