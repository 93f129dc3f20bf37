#include <algorithm>
#include <random>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "ir/graph/infer.h"
#include "ir/graph/text.h"
#include "support/error.h"

namespace opf {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Graph ParseGraph() {
    Graph graph;
    Scope scope;
    Expect("graph");
    Expect("(");
    Until(")", [&] {
      const std::string name = ValueName();
      Expect(":");
      scope[name] = graph.AddInput(ParseType(), name);
    });
    Expect("{");
    while (!Take("return")) ParseNode(graph, scope);
    Until("}", [&] { graph.AddOutput(Operand(scope)); });
    return graph;
  }

 private:
  using Scope = absl::flat_hash_map<std::string, Value*>;

  Error Failure(std::string_view expected) const {
    return InvalidInput("expected ", expected, " at ", Quoted(rest_.substr(0, 40)));
  }

  bool Peek(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return rest_.starts_with(token);
  }
  bool Take(std::string_view token) { return Peek(token) && absl::ConsumePrefix(&rest_, token); }
  void Expect(std::string_view token) {
    if (!Take(token)) throw Failure(Quoted(token));
  }

  // Items with commas between them, up to and including `close`.
  template <class Item>
  void Until(std::string_view close, const Item& item) {
    if (Take(close)) return;
    item();
    while (Take(",")) item();
    Expect(close);
  }

  std::string Word(std::string_view also = "_.") {
    Peek("");
    const auto* end = std::ranges::find_if_not(
        rest_, [&](char c) { return absl::ascii_isalnum(c) || absl::StrContains(also, c); });
    std::string word(rest_.begin(), end);
    if (word.empty()) throw Failure("a word");
    rest_.remove_prefix(word.size());
    return word;
  }

  std::string ValueName() {
    Expect("%");
    return Word();
  }

  Value* Operand(const Scope& scope) {
    const std::string name = ValueName();
    if (!scope.contains(name)) throw InvalidInput("%", name, " is not defined");
    return scope.at(name);
  }

  Dim ParseFactor() {
    if (Take("-")) return ParseFactor() * -1;
    const std::string word = Word();
    if (int64_t value = 0; absl::SimpleAtoi(word, &value)) return value;
    if (!Take("(")) return Dim::Symbol(word);
    Shape operands;
    Until(")", [&] { operands.push_back(ParseDim()); });
    if (operands.size() != 2) throw Failure("two operands");
    return word == "min" ? Min(operands[0], operands[1]) : FloorDiv(operands[0], operands[1]);
  }

  Dim ParseDim() {
    Dim term = ParseFactor();
    while (Take("*")) term = term * ParseFactor();
    return Take("+") || Peek("-") ? term + ParseDim() : term;
  }

  Shape ParseShape() {
    Shape shape;
    Expect("[");
    Until("]", [&] { shape.push_back(ParseDim()); });
    return shape;
  }

  Type ParseType() {
    const std::optional<DType> dtype = DTypeNamed(Word());
    if (!dtype) throw Failure("a shape after an element type");
    return Take("[*]") ? Type::Unranked(*dtype) : Type{*dtype, ParseShape()};
  }

  double Real(const std::string& word) const {
    double value = 0;
    if (!absl::SimpleAtod(word, &value)) throw Failure("a number");
    return value;
  }

  std::string ParseString() {
    size_t end = 0;
    while (end < rest_.size() && rest_[end] != '"') end += rest_[end] == '\\' ? 2 : 1;
    std::string text;
    if (end >= rest_.size() || !absl::CUnescape(rest_.substr(0, end), &text)) {
      throw Failure("a string");
    }
    rest_.remove_prefix(end + 1);
    return text;
  }

  // In any order.
  Attributes ParseAttributes(Op op) {
    Attributes attributes = DefaultAttributes(op);
    for (size_t left = 0; left != rest_.size();) {
      left = rest_.size();
      ForEachField(attributes,
                   [&](std::string_view name, auto& field) { ParseField(name, field); });
    }
    return attributes;
  }

  template <class Field>
  void ParseField(std::string_view name, Field& field) {
    if constexpr (std::is_same_v<Field, std::string>) {
      if (Take("\"")) field = ParseString();
    } else if constexpr (std::is_same_v<Field, bool>) {
      field |= Take(name);
    } else if (Take(absl::StrCat(name, "="))) {
      if constexpr (std::is_same_v<Field, double>) field = Real(Word(".+-"));
      if constexpr (std::is_same_v<Field, int64_t>) field = ParseDim().constant();
      if constexpr (std::is_same_v<Field, Dim>) field = ParseDim();
      if constexpr (std::is_same_v<Field, Ints>) field = ToInts(ParseShape());
      if constexpr (std::is_same_v<Field, Shape>) field = ParseShape();
    }
  }

  Tensor MakeConstant(const Type& type, const std::vector<std::string>& words) {
    if (!words.empty() && std::ssize(words) != type.elements()) throw Failure("one value each");
    Tensor tensor(type.dtype, type.sizes());
    for (int64_t i = 0; i < type.elements(); ++i) {
      int64_t whole = 0;
      if (!words.empty() && !IsFloat(type.dtype) && absl::SimpleAtoi(words[i], &whole)) {
        tensor.Write<int64_t>(i, {&whole, 1});
      } else {
        const double real = words.empty() ? normal_(random_) : Real(words[i]);
        tensor.Write<double>(i, {&real, 1});
      }
    }
    return tensor;
  }

  Op ParseOp() {
    const std::string word = Word();
    for (const OpInfo& info : AllOps()) {
      if (absl::EqualsIgnoreCase(info.name, word)) return info.op;
    }
    throw InvalidInput("there is no op ", Quoted(word));
  }

  void ParseNode(Graph& graph, Scope& scope) {
    std::vector<std::string> names;
    Until("=", [&] { names.push_back(ValueName()); });
    const Op op = ParseOp();
    std::vector<Value*> operands;
    Expect("(");
    Until(")", [&] { operands.push_back(Operand(scope)); });
    Attributes attributes = ParseAttributes(op);
    std::vector<std::string> values;
    if (Take("values=[")) Until("]", [&] { values.push_back(Word(".+-")); });
    std::vector<Type> types;
    while (Take(types.empty() ? ":" : ",")) types.push_back(ParseType());
    if (auto* fusion = std::get_if<attr::Fusion>(&attributes))
      fusion->body = std::make_shared<Graph>(ParseGraph());
    if (auto* composite = std::get_if<attr::Composite>(&attributes))
      composite->body = std::make_shared<Graph>(ParseGraph());
    if (op == Op::kConstant) attributes = attr::Constant{MakeConstant(types.at(0), values)};
    if (Info(op).kind != OpKind::kOther) {
      types = {InferType(op, operands, attributes, types.empty() ? Type{} : types[0])};
    }
    if (names.empty() || types.size() != names.size()) throw Failure("one type for each result");
    const auto origin = std::make_shared<Origin>(
        Origin{.position = ++nodes_, .name = names[0], .op_type = std::string(Info(op).name)});
    const Node& node = graph.Insert(graph.return_node(), op, std::move(operands),
                                    std::move(attributes), types, {origin});
    for (size_t i = 0; i < names.size(); ++i) {
      node.results[i]->name = names[i];
      scope[names[i]] = node.results[i].get();
    }
  }

  std::string_view rest_;
  int nodes_ = 0;
  std::mt19937 random_;
  std::normal_distribution<double> normal_;
};

}  // namespace

Graph ParseGraph(std::string_view text) { return Parser(text).ParseGraph(); }

}  // namespace opf
