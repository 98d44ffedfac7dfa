// Floating-point arithmetic, comparisons and conversions, as the PTX ISA defines them.
//
// An approximate instruction gives the host's result, which is at least as exact. A multiplication is never fused
// with an addition, though ptxas may do that.
#include <cfenv>
#include <limits>

#include "decoder.h"

namespace simulator::ptx {
namespace {

// The 16-bit formats compute in float64, and round once.
struct Half {
    _Float16 value;

    Half(double wide) : value(wide) {}
    operator double() const { return value; }
};

struct BFloat {
    uint16_t bits;

    BFloat(double wide) {
        constexpr int FRACTION_BITS = 7, LEAST_EXPONENT = -126;
        if (std::isfinite(wide) && wide) {
            const int unit = std::max(std::ilogb(wide), LEAST_EXPONENT) - FRACTION_BITS;
            wide = std::ldexp(std::nearbyint(std::ldexp(wide, -unit)), unit);
        }
        bits = std::isnan(wide) ? 0x7FFF : to_bits(float(wide)) >> 16;
    }
    operator double() const { return from_bits<float>(uint32_t(bits) << 16); }
};

template <class Float>
using Computed = std::conditional_t<sizeof(Float) == 2, double, Float>;

// Calls `decode` with a value of the C++ type that stands for a floating-point type.
template <class Decode>
Instruction with_format(Type type, Decode decode) {
    if (type.kind == 'h') return decode(BFloat(0));
    return type.bits == 16 ? decode(Half(0)) : type.bits == 32 ? decode(float()) : decode(double());
}

// What the modifiers .ftz and .sat do to operands and results.
struct Limits {
    bool flushes, saturates;

    explicit Limits(Statement& statement) : flushes(statement.take("ftz")), saturates(statement.take("sat")) {}

    template <class Value>
    Value operand(Value value) const {
        const bool is_subnormal = flushes && std::abs(value) < std::numeric_limits<Value>::min();
        return is_subnormal ? std::copysign(Value(0), value) : value;
    }

    template <class Value>
    Value result(Value value) const {
        return !saturates ? operand(value) : value > 0 ? std::min(operand(value), Value(1)) : 0;
    }
};

Instruction with_rounding(Instruction instruction, const std::string& mode) {
    static const std::map<char, int> DIRECTIONS = {{'z', FE_TOWARDZERO}, {'m', FE_DOWNWARD}, {'p', FE_UPWARD}};
    if (mode.empty() || mode[1] == 'n') return instruction;
    instruction.execute = [execute = instruction.execute, direction = DIRECTIONS.at(mode[1])](Warp& warp, Mask mask) {
        std::fesetround(direction);
        execute(warp, mask);
        std::fesetround(FE_TONEAREST);
    };
    return instruction;
}

// Each comparison is the set of outcomes for which it is true.
template <class Float>
Instruction compare(Statement& statement) {
    enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
    static const std::map<std::string, int> ORDERED = {
        {"eq", EQUAL},
        {"ne", LESS | GREATER},
        {"lt", LESS},
        {"le", LESS | EQUAL},
        {"gt", GREATER},
        {"ge", GREATER | EQUAL},
        {"nan", UNORDERED},
        {"num", LESS | EQUAL | GREATER},
    };
    int outcomes = 0;
    for (const auto& [name, set] : ORDERED)
        outcomes |= statement.take(name) ? set : statement.take(name + "u") ? set | UNORDERED : 0;
    const Limits limits(statement);
    return lanewise<bool, Float, Float>(statement, [=](Computed<Float> a, Computed<Float> b) {
        a = limits.operand(a), b = limits.operand(b);
        return (outcomes & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0;
    });
}

template <class Float>
Instruction arithmetic(Statement& statement) {
    using Value = Computed<Float>;
    const std::string& name = statement.name;
    if (name == "setp") return compare<Float>(statement);
    const Limits limits(statement);
    const bool is_approximate = !statement.take_one({"approx", "full"}).empty();
    const auto unary = [&](Value (*function)(Value)) {
        return lanewise<Float, Float>(statement, [=](Value a) { return limits.result(function(limits.operand(a))); });
    };
    const auto binary = [&](auto function) {
        return lanewise<Float, Float, Float>(statement, [=](Value a, Value b) {
            return limits.result(function(limits.operand(a), limits.operand(b)));
        });
    };

    if (name == "add") return binary(std::plus());
    if (name == "sub") return binary(std::minus());
    if (name == "mul") return binary(std::multiplies());
    if (name == "div") return binary(std::divides());
    if (name == "copysign") return binary([](Value sign, Value size) { return std::copysign(size, sign); });
    if (name == "min" || name == "max")
        return binary([is_min = name == "min", keeps_nan = statement.take("NaN")](Value a, Value b) {
            if (std::isnan(a) || std::isnan(b)) return keeps_nan ? a + b : std::isnan(a) ? b : a;
            return (a == b ? std::signbit(a) : a < b) == is_min ? a : b;
        });
    if (name == "fma")
        return lanewise<Float, Float, Float, Float>(statement, [=](Value a, Value b, Value c) {
            return limits.result(std::fma(limits.operand(a), limits.operand(b), limits.operand(c)));
        });
    // In float64 the approximation has only the upper 32 bits, which the math library then refines.
    if (name == "rcp" && is_approximate && sizeof(Float) == 8)
        return unary([](Value a) -> Value { return from_bits<double>(to_bits(1.0 / a) >> 32 << 32); });
    if (name == "rcp") return unary([](Value a) { return 1 / a; });
    if (name == "neg") return unary([](Value a) { return -a; });
    if (name == "abs") return unary([](Value a) { return std::abs(a); });
    if (name == "sqrt") return unary([](Value a) { return std::sqrt(a); });
    if (name == "rsqrt") return unary([](Value a) { return 1 / std::sqrt(a); });
    if (name == "ex2") return unary([](Value a) { return std::exp2(a); });
    if (name == "lg2") return unary([](Value a) { return std::log2(a); });
    throw Unknown{};
}

// A value out of range becomes the nearest one. NaN becomes 0, or the top bit alone where either type has 64 bits.
uint64_t to_integer(double whole, Type to, bool is_from_double) {
    const bool is_signed = to.kind == 's';
    const double end = std::ldexp(1, to.bits - is_signed);
    if (std::isnan(whole)) return is_from_double || to.bits == 64 ? uint64_t{1} << (to.bits - 1) : 0;
    if (whole >= end) return ~uint64_t{0} >> (64 - to.bits + is_signed);
    return whole < 0 ? int64_t(std::max(whole, is_signed ? -end : 0)) : uint64_t(whole);
}

// The modifiers rni, rzi, rmi and rpi round to a whole number, in the direction that `with_rounding` has set.
Instruction convert(Statement& statement, bool makes_whole) {
    const Type from = statement.take_type(), to = statement.take_type();
    if (from.is_integer() && to.is_integer())
        return lanewise<uint64_t, uint64_t>(statement, [=](uint64_t a) {
            return extended(extended(a, from.bits, from.kind == 's'), to.bits, to.kind == 's');
        });
    const Limits limits(statement);
    if (from.is_integer())
        return with_format(to, [&]<class To>(To) {
            return lanewise<To, uint64_t>(statement, [=](uint64_t a) {
                a = extended(a, from.bits, from.kind == 's');
                return limits.result(from.kind == 's' ? Computed<To>(int64_t(a)) : Computed<To>(a));
            });
        });
    return with_format(from, [&]<class From>(From) {
        const auto read = [=](Computed<From> a) {
            return makes_whole ? std::nearbyint(limits.operand(a)) : limits.operand(a);
        };
        if (to.is_integer())
            return lanewise<uint64_t, From>(statement, [=](From a) {
                return to_integer(read(a), to, from.bits == 64);
            });
        return with_format(to, [&]<class To>(To) {
            return lanewise<To, From>(statement, [=](From a) { return limits.result(Computed<To>(read(a))); });
        });
    });
}

// `cvt.rn.f16x2.f32 d, a, b` puts a in the upper half of d, and b in the lower.
Instruction convert_pair(Statement& statement, const std::string& rounding, const std::string& pair) {
    const std::string opcode = "cvt." + rounding + "." + pair.substr(0, pair.size() - 2) + ".f32 ";
    if (!statement.take("f32") || statement.operands.size() != 3) throw Unknown{};
    for (const size_t index : {1, 2}) {
        const std::string half = statement.assembler.temporary();
        statement.assembler.emit(opcode + half + ", " + std::exchange(statement.operands[index], half));
    }
    return lanewise<uint32_t, uint16_t, uint16_t>(statement, [](uint32_t high, uint32_t low) {
        return high << 16 | low;
    });
}

}  // namespace

std::optional<Instruction> decode_float(Statement& statement) {
    if (statement.name != "cvt" && !Statement(statement).take_type().is_float()) return std::nullopt;
    const std::string rounding = statement.take_one({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
    if (statement.name == "cvt") {
        if (const std::string pair = statement.take_one({"f16x2", "bf16x2"}); !pair.empty())
            return convert_pair(statement, rounding, pair);
        return with_rounding(convert(statement, rounding.size() == 3), rounding);
    }
    const auto decode = [&]<class Float>(Float) { return arithmetic<Float>(statement); };
    return with_rounding(with_format(statement.take_type(), decode), rounding);
}

}  // namespace simulator::ptx
