#include "passes/fusion/fingerprint.h"

#include <algorithm>
#include <bit>

#include "absl/container/flat_hash_map.h"

namespace opf {
namespace {

class Fingerprinter {
 public:
  std::string Of(const Region& region) && {
    numbers_.reserve(region.inputs.size() + region.nodes.size());
    Add(std::ssize(region.inputs));
    for (int i = 0; i < std::ssize(region.inputs); ++i) {
      Define(region.inputs[i]);
      AddLiteral(region.inputs[i]);
      Add(region.IsWeight(i) ? 1 : 0);
    }
    Add(region.updated_input.value_or(-1));
    for (const auto* spacings : {&region.spacings, &region.input_spacings}) {
      Add(std::ssize(*spacings));
      for (const auto& [number, spacing] : *spacings)
        AddAll(Ints{static_cast<int64_t>(number), spacing.width, spacing.pitch});
    }
    Add(std::ssize(region.nodes));
    for (const Node* node : region.nodes) AddNode(*node);
    for (const Value* output : region.outputs) Add(numbers_.at(output));
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

 private:
  void Add(int64_t word) { words_.push_back(word); }
  void Add(const Dim& dim) { Add(dim.constant()); }

  template <class List>
  void AddAll(const List& list) {
    Add(std::ssize(list));
    for (const auto& entry : list) Add(entry);
  }

  void AddBytes(std::string_view bytes) {
    Add(std::ssize(bytes));
    const size_t first = words_.size();
    words_.resize(first + CeilDiv(std::ssize(bytes), sizeof(int64_t)));
    std::ranges::copy(bytes, reinterpret_cast<char*>(words_.data() + first));
  }

  void AddLiteral(const Value* value) {
    AddBytes(IsLiteral(value) ? value->constant()->view() : "");
  }

  void Define(const Value* value) {
    numbers_.emplace(value, std::ssize(numbers_));
    Add(static_cast<int64_t>(value->dtype()));
    AddAll(value->shape());
  }

  void AddNode(const Node& node) {
    Add(static_cast<int64_t>(node.op));
    Add(std::ssize(node.operands));
    for (const Value* operand : node.operands) {
      const auto found = numbers_.find(operand);
      Add(found == numbers_.end() ? -1 : found->second);
      if (found != numbers_.end()) continue;
      Define(operand);
      AddLiteral(operand);
    }
    ForEachField(node.attributes, [&]<class Field>(std::string_view, const Field& field) {
      if constexpr (std::is_arithmetic_v<Field>) {
        Add(std::bit_cast<int64_t>(static_cast<double>(field)));
      } else if constexpr (std::is_same_v<Field, Dim>) {
        Add(field);
      } else {
        AddAll(field);
      }
    });
    Add(static_cast<int64_t>(node.role));
    AddBytes(node.body() != nullptr ? Fingerprint(Region::OfBody(*node.body())) : "");
    Add(std::ssize(node.results));
    for (const auto& result : node.results) Define(result.get());
  }

  Ints words_;
  absl::flat_hash_map<const Value*, int64_t> numbers_;
};

}  // namespace

std::string Fingerprint(const Region& region) { return Fingerprinter().Of(region); }

}  // namespace opf
