// The graph: nodes in topological order, and the values between them.
#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "ir/graph/attributes.h"
#include "ir/graph/op.h"
#include "ir/tensor/tensor.h"

namespace opfuse_onnx {
class NodeProto;
}

namespace opf {

class Graph;
struct Node;

// A node of the imported file. One in a subgraph has the position of the node that holds it.
struct Origin {
  int position = 0;
  std::string name;
  std::string op_type;
  // The operator, its attributes and which inputs and outputs are given. Equal signatures on equal
  // operands give equal results. Empty when that is not known.
  std::string signature;
  std::shared_ptr<const opfuse_onnx::NodeProto> proto;
};

// Sorted by position.
using Origins = std::vector<std::shared_ptr<const Origin>>;
void Merge(Origins& into, const Origins& more);
std::vector<std::string> Names(const Origins& origins);
// For messages: "node 'a' (Add)", or "nodes 'a', 'b'".
std::string Describe(const Origins& origins);

// What a node is to the emitter that will take it. It does not change what the node computes.
enum class Role {
  kNone,
  kColumnSections,     // A Concat of [rows, columns] in fp32. See codegen/matmul/sections.h.
  kGrows,              // A Concat whose parts are stored into place. See nested_concats.h.
  kUndoesLayout,       // A Transpose of weights that were laid out for the kernel that reads them.
  kSquaredDeviations,  // A composite: the sum of squared distances from the mean.
  kInterleaves,        // A Transpose of a convolution's phases. See codegen/matmul/conv_parts.h.
  kRunSums,            // A ReduceSum over runs of a norm's input: [moment, run, row, 1].
  kStandardized,       // A Convert of a norm without its gain. See codegen/matmul/norms.h.
  kMatVec,             // A MatMul of a few rows. See codegen/matvec/lowering.h.
  kRecurrence,         // A Loop that is one kernel. See codegen/recurrent/schedule.h.
  kHidesPadding,       // A Where that keeps a bucket's padding out of a softmax.
  // The nodes of attention. See codegen/attention/schedule.h.
  kInAttention,
  kScores,
  kLogits,
  kFilledKeys,
  kFirstKey,
  kEndKey,
  kIsPlainRange,
  kIsTrustedRange,
  kZeroesBlindRows,
  kZeroesNaNRows,
  kWeightedValues,
};

struct Value {
  Type type;
  std::string name;  // In the ONNX file, if it has one.
  Node* producer = nullptr;
  std::vector<Node*> users;  // One entry for each use.

  DType dtype() const { return type.dtype; }
  const Shape& shape() const { return type.shape; }
  // The tensor, if a Constant gives this value.
  const Tensor* constant() const;
};

struct Node {
  Op op = Op::kInput;
  int id = 0;  // Unique in its graph.
  std::vector<Value*> operands;
  std::vector<std::unique_ptr<Value>> results;
  Attributes attributes;
  Role role = Role::kNone;
  Origins origins;
  std::list<Node>::iterator position;

  Value* result() const { return results[0].get(); }
  std::vector<Value*> result_values() const;
  std::vector<Type> result_types() const;

  // The attributes of the op that each names. Asking another op is a fault.
  const attr::Dims& dims() const { return std::get<attr::Dims>(attributes); }
  const attr::Transpose& transpose() const { return std::get<attr::Transpose>(attributes); }
  const attr::Slice& slice() const { return std::get<attr::Slice>(attributes); }
  const attr::Window& window() const { return std::get<attr::Window>(attributes); }
  const attr::Concat& concat() const { return std::get<attr::Concat>(attributes); }
  const attr::Pad& pad() const { return std::get<attr::Pad>(attributes); }
  const attr::Take& take() const { return std::get<attr::Take>(attributes); }
  const attr::TopK& top_k() const { return std::get<attr::TopK>(attributes); }
  const attr::NonZero& non_zero() const { return std::get<attr::NonZero>(attributes); }
  const attr::Suppress& suppress() const { return std::get<attr::Suppress>(attributes); }
  const attr::Norm& norm() const { return std::get<attr::Norm>(attributes); }
  const attr::Parts& parts() const { return std::get<attr::Parts>(attributes); }
  const attr::RoiAlign& roi_align() const { return std::get<attr::RoiAlign>(attributes); }
  const attr::Reduce& reduce() const { return std::get<attr::Reduce>(attributes); }
  const attr::MatMul& matmul() const { return std::get<attr::MatMul>(attributes); }
  const attr::Conv& conv() const { return std::get<attr::Conv>(attributes); }
  const attr::Loop& loop() const { return std::get<attr::Loop>(attributes); }
  const attr::Composite& composite() const { return std::get<attr::Composite>(attributes); }
  const attr::Fusion& fusion() const { return std::get<attr::Fusion>(attributes); }
  const attr::Opaque& opaque() const { return std::get<attr::Opaque>(attributes); }

  // Null unless it is a composite or a fusion.
  const Graph* body() const;
  // That, or a loop's body.
  const Graph* inner_graph() const { return op == Op::kLoop ? loop().body.get() : body(); }
  // Null unless it is a composite or an opaque node that `optimize` writes as the file had it.
  const Origin* spelling() const;
};

class Graph {
 public:
  Graph();
  Graph(Graph&&) = default;
  Graph& operator=(Graph&&) = default;

  Graph Copy() const;

  // The last node is the Return, whose operands are the outputs.
  std::list<Node>& nodes() { return nodes_; }
  const std::list<Node>& nodes() const { return nodes_; }
  const std::vector<Value*>& inputs() const { return inputs_; }
  const std::vector<Value*>& outputs() const { return nodes_.back().operands; }
  Node& return_node() { return nodes_.back(); }
  // Nodes made from now on have this id or a higher one.
  int next_id() const { return next_id_; }

  Value* AddInput(Type type, std::string name = {});
  void AddOutput(Value* value);
  // Returns the first `count` outputs, which are outputs no more. Their nodes stay.
  std::vector<Value*> TakeOutputs(int64_t count);

  // Adds a node as given; Builder infers types and folds constants.
  Node& Insert(Node& before, Op op, std::vector<Value*> operands, Attributes attributes,
               const std::vector<Type>& types, Origins origins);
  // Adds a copy of `node`, which may belong to another graph, on other operands.
  Node& InsertCopy(Node& before, const Node& node, std::vector<Value*> operands);

  static void SetOperand(Node& node, size_t index, Value* value);
  static void ReplaceUses(Value* old_value, Value* new_value);

  // Erases `node` if nothing reads it, and then its operands in the same way. Inputs stay.
  void EraseIfDead(Node& node);
  void EraseDeadNodes();
  // Restores the order after operands were set to later values. Nodes move up no more than needed.
  void Sort();

 private:
  std::list<Node> nodes_;
  std::vector<Value*> inputs_;
  int next_id_ = 1;
};

}  // namespace opf
