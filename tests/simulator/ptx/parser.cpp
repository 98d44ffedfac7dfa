// Reads one kernel out of a module of PTX.
#include <cstring>
#include <sstream>

#include "decoder.h"

namespace simulator::ptx {
namespace {

using std::string;

string trimmed(const string& text, const char* margin = " \t\r\n") {
    const size_t first = text.find_first_not_of(margin);
    return first == string::npos ? "" : text.substr(first, text.find_last_not_of(margin) + 1 - first);
}

// The parts between separators that are outside all brackets.
std::vector<string> split(const string& text, const char* separators) {
    std::vector<string> parts(1);
    int depth = 0;
    for (const char letter : text) {
        depth += bool(std::strchr("{[(", letter)) - bool(std::strchr("}])", letter));
        if (!depth && std::strchr(separators, letter))
            parts.emplace_back();
        else
            parts.back() += letter;
    }
    for (string& part : parts) part = trimmed(part);
    std::erase(parts, "");
    return parts;
}

// A declaration such as `.shared .align 8 .b8 totals[1024]`. An array without a length has the size 0.
struct Variable {
    string name;
    size_t size, alignment;

    explicit Variable(const string& declaration) {
        const std::vector<string> words = split(declaration.substr(0, declaration.find('=')), " \t\n");
        name = words.back().substr(0, words.back().find('['));
        // A pointer's `.align` is that of what it points to.
        const auto end = std::ranges::find(words, ".ptr");
        size = alignment = 1;
        for (auto word = words.begin(); word != end; ++word) {
            if (*word == ".align") alignment = std::stoul(word[1]);
            if (word->size() > 2 && (*word)[0] == '.' && std::isdigit((*word)[2]))
                size = std::stoul(word->substr(2)) / 8;
        }
        alignment = std::max(alignment, size);
        if (name != words.back()) size *= std::atol(words.back().c_str() + name.size() + 1);
    }

    // Returns its offset in a space of which `used` bytes are taken.
    size_t place(size_t& used) const {
        const size_t offset = (used + alignment - 1) / alignment * alignment;
        used = offset + size;
        return offset;
    }
};

class Parser final : Assembler {
  public:
    Parser(const string& module, const string& name) {
        kernel.name = name;
        const string text = without_comments(module);
        const size_t entry = text.find(".entry " + name + "(");
        if (entry == string::npos) throw Error(NOT_FOUND, "the module is not PTX with a kernel named " + name);
        const size_t body = text.find('{', entry);
        read_signature(text.substr(entry, body - entry));
        read_variables(text, body);
        read_body(text, body);
        kernel.instructions.push_back({Instruction::EXIT});
        for (const auto& [index, label] : branches) {
            if (!labels.count(label)) throw Error(INVALID_PTX, name + " branches to an unknown label: " + label);
            kernel.instructions[index].target = labels[label];
        }
    }

    Kernel kernel;

  private:
    // The registers of one pair of braces. `.reg .b32 %r<9>` declares the prefix "%r".
    struct Scope {
        std::vector<string> names, prefixes;
        std::map<string, uint32_t> used;

        bool declares(const string& name) const {
            const string prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
            return std::ranges::count(names, name) || (prefix != name && std::ranges::count(prefixes, prefix));
        }
    };

    // Directives without a semicolon get one, and the names of source files are taken out.
    string without_comments(const string& module) {
        string text;
        std::istringstream lines(module);
        for (string line; std::getline(lines, line);) {
            line = trimmed(line.substr(0, line.find("//")));
            if (line.starts_with(".file")) {
                const size_t quote = line.find('"'), end = line.find('"', quote + 1), slash = line.rfind('/', end);
                const size_t start = (slash == string::npos ? quote : slash) + 1;
                files[std::atoi(line.c_str() + 5)] = line.substr(start, end - start);
            } else if (line.starts_with(".target")) {
                kernel.target = std::atoi(line.c_str() + line.find('_') + 1);
            } else {
                text += line + (line.starts_with(".loc\t") || line.starts_with(".loc ") ? ";\n" : "\n");
            }
        }
        return text;
    }

    void read_signature(const string& signature) {
        const size_t open = signature.find('('), close = signature.find(')');
        size_t used = 0;
        for (const string& declaration : split(signature.substr(open + 1, close - open - 1), ",")) {
            const Variable parameter(declaration);
            kernel.parameters.push_back({symbols[parameter.name] = parameter.place(used), parameter.size});
        }
        if (const size_t at = signature.find("ntid"); at != string::npos) {
            kernel.most_threads = std::atoi(signature.c_str() + at + 4);
            if (signature.find(".reqntid") != string::npos) kernel.least_threads = kernel.most_threads;
        }
    }

    // Shared variables are laid out first, and then comes the dynamic shared memory. A module's global variables get
    // the null address, since kernels only pass those on to failed assertions.
    void read_variables(const string& text, size_t body) {
        std::vector<Variable> dynamic;
        std::istringstream lines(
            text.substr(0, text.find(".entry")) + text.substr(body, text.find(".entry", body) - body)
        );
        for (string line; std::getline(lines, line);) {
            const string declaration = line.substr(0, line.find(';'));
            if (line.starts_with(".global")) symbols[Variable(declaration).name] = 0;
            if (line.starts_with(".extern .shared")) dynamic.emplace_back(declaration);
            if (line.starts_with(".shared")) {
                const Variable variable(declaration);
                symbols[variable.name] = variable.place(kernel.static_shared_bytes);
            }
        }
        for (const Variable& variable : dynamic) symbols[variable.name] = variable.place(kernel.static_shared_bytes);
    }

    void read_body(const string& text, size_t at) {
        do {
            at = text.find_first_not_of(" \t\n;", at);
            const size_t word_end = text.find_first_of(" \t\n;", at);
            if (text[at] == '{') {
                scopes.emplace_back(), ++at;
            } else if (text[at] == '}') {
                scopes.pop_back(), ++at;
            } else if (text[word_end - 1] == ':') {
                labels[text.substr(at, word_end - 1 - at)] = kernel.instructions.size();
                at = word_end;
            } else {
                const size_t end = text.find(';', at);
                read_statement(text.substr(at, end - at));
                at = end;
            }
        } while (!scopes.empty());
    }

    void read_statement(const string& text) {
        const std::vector<string> words = split(text, " \t\n,");
        if (words[0] == ".loc") {
            source_line = " (" + files[std::stoi(words[1])] + ":" + words[2] + ")";
        } else if (words[0] == ".reg") {
            for (const string& word : words) {
                const size_t range = word.find('<');
                (range == string::npos ? scopes.back().names : scopes.back().prefixes).push_back(word.substr(0, range));
            }
        } else if (words[0] != ".shared" && words[0] != ".pragma" && words[0] != ".param") {
            const bool is_guarded = text[0] == '@';
            description.clear();
            for (const string& word : split(text, " \t\n")) description += (description.empty() ? "`" : " ") + word;
            description += "`" + source_line;
            try {
                is_guard_negated = text.starts_with("@!");
                if (is_guarded) guard = operand(trimmed(words[0], "@!"));
                emit(is_guarded ? trimmed(text.substr(words[0].size())) : text);
                guard.reset();
            } catch (const Unknown&) {
                throw Error(
                    INVALID_PTX, "the simulator does not know this instruction of " + kernel.name + ": " + description
                );
            }
        }
    }

    void emit(const string& text) override {
        const size_t gap = std::min(text.find_first_of(" \t\n"), text.size());
        const std::vector<string> opcode = split(text.substr(0, gap), ".");
        Statement statement{*this, opcode[0], {opcode.begin() + 1, opcode.end()}, split(text.substr(gap), ",")};
        if (opcode[0] != "cvt" && opcode.back().ends_with("16x2"))
            return emit_halves(statement, text.substr(0, gap - 2));
        std::optional<Instruction> instruction = decode_flow(statement);
        for (const auto decode : {decode_move, decode_access, decode_collective, decode_float, decode_integer})
            if (!instruction) instruction = decode(statement);
        if (!instruction || !statement.modifiers.empty()) throw Unknown{};
        instruction->guard = guard;
        instruction->is_guard_negated = is_guard_negated;
        instruction->description = description;
        kernel.instructions.push_back(std::move(*instruction));
    }

    // A packed instruction, such as add.s16x2, is its plain form on each half of its operands.
    void emit_halves(const Statement& packed, const string& plain_opcode) {
        const std::vector<string> targets = split(packed.operands.at(0), "|");  // A comparison has one for each half.
        const string low_result = targets.size() == 2 ? targets[0] : temporary();
        const string high_result = targets.size() == 2 ? targets[1] : temporary();
        string low = plain_opcode + " " + low_result, high = plain_opcode + " " + high_result;
        for (size_t index = 1; index < packed.operands.size(); ++index) {
            const string low_half = temporary(), high_half = temporary();
            emit("mov.b32 {" + low_half + ", " + high_half + "}, " + packed.operands[index]);
            low += ", " + low_half, high += ", " + high_half;
        }
        emit(low), emit(high);
        if (targets.size() == 1) emit("mov.b32 " + targets[0] + ", {" + low_result + ", " + high_result + "}");
    }

    std::optional<Instruction> decode_flow(Statement& statement) {
        if (statement.name == "ret" || statement.name == "exit") return Instruction{Instruction::EXIT};
        if (statement.name == "bra") {
            statement.take("uni");
            branches.emplace_back(kernel.instructions.size(), statement.operands.at(0));
            return Instruction{Instruction::BRANCH};
        }
        if (statement.name == "trap" || (statement.name == "call" && statement.operands.at(0) == "__assertfail")) {
            statement.take("uni");
            return Instruction{Instruction::NEXT, [](Warp&, Mask) { throw Fault("an assertion has failed"); }};
        }
        return std::nullopt;
    }

    Operand operand(const string& text) override {
        static const std::map<string, uint32_t> SPECIAL = {
            {"%tid.x", THREAD},
            {"%laneid", LANE},
            {"%ntid.x", THREADS},
            {"%ctaid.x", BLOCK},
            {"%ctaid.y", BLOCK + 1},
            {"%ctaid.z", BLOCK + 2},
            {"%nctaid.x", BLOCKS},
            {"%nctaid.y", BLOCKS + 1},
            {"%nctaid.z", BLOCKS + 2},
        };
        if (text == "_") return operand(temporary());
        if (text[0] == '!') {
            const string negated = temporary();
            return emit("not.pred " + negated + ", " + text.substr(1)), operand(negated);
        }
        if (text[0] == '-' || std::isdigit(text[0])) return constant(number(text));
        for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope) {
            if (!scope->used.count(text) && scope->declares(text)) scope->used[text] = kernel.registers++;
            if (const auto found = scope->used.find(text); found != scope->used.end()) return {false, found->second};
        }
        if (SPECIAL.count(text)) return {false, SPECIAL.at(text)};
        if (symbols.count(text)) return constant(symbols[text]);
        throw Unknown{};
    }

    // PTX writes a float as its bits, after 0f or 0d.
    static uint64_t number(const string& text) {
        const bool is_float = text.size() > 2 && text[0] == '0' && std::strchr("fFdD", text[1]);
        char* end;
        const uint64_t bits = std::strtoull(text.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
        if (*end && string(end) != "U") throw Unknown{};
        return bits;
    }

    Operand constant(uint64_t bits) {
        const auto [entry, is_new] = constants.try_emplace(bits, kernel.constants.size());
        if (is_new) kernel.constants.emplace_back().fill(bits);
        return {true, entry->second};
    }

    string temporary() override {
        const string name = "%temporary" + std::to_string(kernel.registers);
        scopes.back().used[name] = kernel.registers++;
        return name;
    }

    std::map<int, string> files;
    std::map<string, uint64_t> symbols;
    std::map<uint64_t, uint32_t> constants;
    std::map<string, size_t> labels;
    std::vector<std::pair<size_t, string>> branches;
    std::vector<Scope> scopes;
    // These belong to the statement that is being read.
    string source_line, description;
    std::optional<Operand> guard;
    bool is_guard_negated = false;
};

}  // namespace

string Statement::take_one(std::initializer_list<const char*> choices) {
    for (const char* choice : choices)
        if (take(choice)) return choice;
    return "";
}

Type Statement::take_type() {
    static const std::map<string, Type> TYPES = {
        {"b8", {'b', 8}},
        {"b16", {'b', 16}},
        {"b32", {'b', 32}},
        {"b64", {'b', 64}},
        {"s8", {'s', 8}},
        {"s16", {'s', 16}},
        {"s32", {'s', 32}},
        {"s64", {'s', 64}},
        {"u8", {'u', 8}},
        {"u16", {'u', 16}},
        {"u32", {'u', 32}},
        {"u64", {'u', 64}},
        {"f16", {'f', 16}},
        {"bf16", {'h', 16}},
        {"f32", {'f', 32}},
        {"f64", {'f', 64}},
        {"pred", {'p', 1}},
    };
    if (modifiers.empty() || !TYPES.count(modifiers.back())) throw Unknown{};
    const Type type = TYPES.at(modifiers.back());
    modifiers.pop_back();
    return type;
}

Operand Statement::operand(size_t index) const {
    const std::vector<Operand> items = vector(index);
    if (items.size() != 1) throw Unknown{};
    return items[0];
}

std::vector<Operand> Statement::vector(size_t index) const {
    if (index >= operands.size()) throw Unknown{};
    std::vector<Operand> items;
    for (const string& item : split(trimmed(operands[index], "{}[]"), ",|+")) items.push_back(assembler.operand(item));
    return items;
}

std::shared_ptr<const Kernel> parse(const string& module, const string& name) {
    return std::make_shared<const Kernel>(std::move(Parser(module, name).kernel));
}

}  // namespace simulator::ptx
