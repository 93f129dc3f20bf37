// Imports the nodes of a main graph, a subgraph or a function body into one flat graph.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/container/node_hash_map.h"
#include "frontend/import/importer.h"
#include "frontend/import/lowering.h"
#include "frontend/model/proto.h"

namespace opf {

using OriginPtr = std::shared_ptr<const Origin>;

// What a name stands for. Sequences and optionals exist only while importing, as lists.
struct Item {
  enum class Kind { kValue, kSequence, kOptional };

  Item(Value* value = nullptr) : value(value) {}  // NOLINT(google-explicit-constructor)
  Item(Kind kind, std::vector<Item> parts) : kind(kind), parts(std::move(parts)) {}

  bool is_container() const { return kind != Kind::kValue; }
  bool is_omitted() const { return !is_container() && value == nullptr; }
  // The value, which is null for an omitted input. A container is an error.
  Value* tensor() const;

  Kind kind = Kind::kValue;
  Value* value = nullptr;   // For a container, what a node that is kept whole reads.
  std::vector<Item> parts;  // An optional has one or none.
};
using Items = std::vector<Item>;

class Scope {
 public:
  // The outermost scope asks `fallback`, once, for a name that it lacks.
  explicit Scope(std::function<Item(const std::string&)> fallback)
      : fallback_(std::move(fallback)) {}
  explicit Scope(Scope* outer) : outer_(outer) {}

  void Define(const std::string& name, Item item) { items_[name] = std::move(item); }
  const Item& Find(const std::string& name);

 private:
  Scope* outer_ = nullptr;
  std::function<Item(const std::string&)> fallback_;
  absl::node_hash_map<std::string, Item> items_;
};

struct ImportSettings {
  int opset = 0;
  FloatTypes floats = FloatTypes::kAsWritten;
  int64_t max_iterations = 0;
  Oracle oracle;
  bool primitives_only = false;      // As the body of a composite must be.
  bool for_file = false;             // `optimize` will write the graph.
  bool guesses_full_caches = false;  // See Bindings.
};

struct LoweredNode {
  Graph body;  // From the inputs that the node gives to the outputs that it gives.
  Shape assumptions;
};

// A loop's body cannot be imported once for all iterations. Unrolling it shows any real error.
struct CannotTrace : std::exception {};

// Whether some opset and some types let the operator of `node` run.
bool IsKnownOperator(const pb::NodeProto& node);
Error UnknownOperator(const pb::NodeProto& node);

// Its functions throw Unsupported for what they cannot express, and may leave dead nodes behind.
class NodeImporter {
 public:
  // The builder's graph has all its inputs.
  NodeImporter(Builder& builder, ImportSettings settings);

  Builder& builder() const { return builder_; }
  int opset() const { return settings_.opset; }
  bool depends_on_data() const { return depends_on_data_; }
  const std::vector<Value*>& symbolic_counts() const { return symbolic_counts_; }
  const NonZeroSizes& nonzero_sizes() const { return nonzero_sizes_; }

  // What is imported from now on comes from this node of the main graph.
  void Begin(const OriginPtr& origin);
  Item Read(const std::string& name, Scope& scope);
  // Returns an item for each output that has a name.
  Items ImportNode(const OriginPtr& origin, Scope& scope);
  // Defines the nodes' outputs in `scope`. `owner` keeps the nodes alive.
  void ImportNodes(const NodeList& nodes, const std::shared_ptr<const void>& owner, Scope& scope);
  // Inlines a subgraph of the node `holder`, and returns its outputs.
  Items ImportGraph(const pb::GraphProto& graph, const OriginPtr& holder, Scope& outer,
                    Items inputs);
  // Throws when the loops of one node of the main graph have been unrolled too far.
  void CountIteration();

  int64_t iterations() const { return iterations_; }
  // Then the graph may have Loop nodes, and its nodes name those of subgraphs.
  bool is_for_plan() const { return !settings_.for_file && !settings_.primitives_only; }
  // Imports an iteration that stands for all. It throws CannotTrace in place of any error, and
  // of asking the oracle.
  Items TraceIteration(const std::function<Items()>& import);

  // Adds a standard operator with one output, in a form that `optimize` can write.
  Value* Apply(const std::string& op_type, const std::vector<Value*>& inputs,
               std::optional<int64_t> axis = {});
  // A value whose sizes `optimize` can write, as a Reshape of it needs.
  Expr Sized(Value* value);

  // Tells the oracle that nodes which are still to come read a value with no name.
  void ReadLater(const Value* value) { carried_.insert(value); }

  static bool IsConstant(const Value* value);
  // The size that the i64 scalar `value` gives.
  Dim AskForCount(Value* value, const Dim& bound);
  // These two ask the oracle, unless constants give the answer.
  // A constant with the elements of `value`.
  Value* Know(Value* value);
  // [rank, count]: the coordinates of the elements that are not zero. Only the count is asked for.
  Value* FindNonZero(Value* value);

 private:
  std::vector<Value*> Lower(const OriginPtr& origin, std::vector<Value*> inputs);
  std::vector<Value*> LowerWide(const OriginPtr& origin, std::vector<Value*> inputs,
                                const NarrowTypes& narrow);
  std::vector<Value*> Place(LoweredNode lowered, Form form, const OriginPtr& origin,
                            std::vector<Value*> operands);
  OriginPtr InnerOrigin(const pb::NodeProto& node, const std::shared_ptr<const void>& owner);
  void NoteReshape(const Value* target, const Shape& sizes);
  Value* SparseConstant(const pb::SparseTensorProto& sparse);
  bool HaveInputSizesOnly(const std::vector<Value*>& values) const;
  Reply Ask(Value* value, Question::Kind kind, const Dim& bound = 0);
  Value* WithFewCounts(Value* value);
  // As Know, but it may give symbolic sizes.
  Value* KnowSizes(Value* value);

  Builder& builder_;
  ImportSettings settings_;
  Origins origins_;
  std::set<std::string> input_symbols_;  // And those that the oracle gave.
  NonZeroSizes nonzero_sizes_;
  int64_t iterations_ = 0;
  int64_t random_streams_ = 0;
  bool depends_on_data_ = false;
  bool is_tracing_ = false;
  absl::flat_hash_map<const Value*, Value*> known_, sized_, widened_, unpacked_, non_zero_;
  std::vector<Value*> symbolic_counts_;
  std::map<std::string, Dim> joined_counts_;  // By the sum that each names.
  absl::flat_hash_map<std::shared_ptr<const void>, Value*> initializers_;  // Of subgraphs.
  absl::flat_hash_map<const pb::NodeProto*, OriginPtr> inner_origins_;
  absl::flat_hash_set<const Value*> carried_;  // Out of the current node's subgraphs.
};

}  // namespace opf
