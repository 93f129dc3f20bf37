#include "codegen/matmul/sections.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "codegen/matmul/choice.h"
#include "codegen/matvec/lowering.h"
#include "ir/graph/builder.h"
#include "ir/graph/walk.h"
#include "ir/sizes/index_map.h"

namespace opf {
namespace {

struct Section {
  int64_t first, width;
  std::vector<const Node*> views;  // That only permute it.
  Value* result;                   // It has the shape that those give.
  bool transforms = false;
};

bool Permutes(const Node& node) { return node.op == Op::kReshape || node.op == Op::kTranspose; }

// The first value after a Concat into which all that follows from `start` flows together again.
Value* TransformOf(Value* start, const absl::flat_hash_set<const Node*>& after_matmul) {
  constexpr size_t kMostNodes = 32;
  absl::flat_hash_set<const Value*> reached = {start};
  size_t open_uses = start->users.size();
  bool has_concat = false;
  for (auto node = std::next(start->producer->position); reached.size() < kMostNodes; ++node) {
    const auto is_reached = [&](const Value* value) { return reached.contains(value); };
    const auto is_elsewhere = [&](const Value* value) {
      return !is_reached(value) && after_matmul.contains(value->producer);
    };
    const size_t uses = std::ranges::count_if(node->operands, is_reached);
    if (node->op == Op::kReturn) break;
    if (uses == 0) continue;
    const bool is_local = IsElementwise(node->op) || Permutes(*node) || node->op == Op::kSlice ||
                          node->op == Op::kConcat;
    if (!is_local || std::ranges::any_of(node->operands, is_elsewhere)) break;
    has_concat |= node->op == Op::kConcat;
    open_uses -= uses;
    if (open_uses == 0 && has_concat && node->result()->type == start->type) return node->result();
    open_uses += node->result()->users.size();
    reached.insert(node->result());
  }
  return nullptr;
}

// None unless slices of the last axis are all that read `whole`, and take each column once.
std::vector<Section> CutsOf(const Value* whole) {
  std::vector<Section> sections;
  for (const Node* user : whole->users) {
    if (user->op != Op::kSlice) return {};
    const int64_t width = user->result()->shape().back().constant();
    if (user->slice().steps != Ints(whole->type.rank(), 1) ||
        user->result()->type.elements() * whole->shape().back().constant() !=
            whole->type.elements() * width) {
      return {};
    }
    sections.push_back({user->slice().starts.back().constant(), width, {}, user->result()});
  }
  std::ranges::sort(sections, {}, &Section::first);
  int64_t end = 0;
  for (const Section& section : sections) {
    if (section.first != std::exchange(end, section.first + section.width)) return {};
  }
  return whole->shape().back() == end ? sections : std::vector<Section>();
}

// The matmul's result after the elementwise work that all its columns share.
Value* WholeOf(const Node& matmul) {
  Value* whole = matmul.result();
  while (whole->users.size() == 1 && IsElementwise(whole->users[0]->op) &&
         whole->users[0]->result()->shape() == whole->shape()) {
    whole = whole->users[0]->result();
  }
  return whole;
}

// All that need its result.
absl::flat_hash_set<const Node*> NodesAfter(const Node& matmul) {
  absl::flat_hash_set<const Node*> after = {&matmul};
  const auto is_after = [&](const Value* value) { return after.contains(value->producer); };
  for (auto node = matmul.position; node->op != Op::kReturn; ++node) {
    if (std::ranges::any_of(node->operands, is_after)) after.insert(&*node);
  }
  return after;
}

constexpr int64_t kInterleavedRun = 32;

// A GEMM's thread has two of every 8 columns. So a table is prepared with those of each run side by
// side, and read through the inverse view.
Value* Interleaved(Builder& builder, Value* table) {
  const int64_t runs = table->type.elements() / kInterleavedRun;
  Ints order = Range(0, kInterleavedRun);
  for (int64_t& place : order) place = place % 8 / 2 * 8 + place / 8 * 2 + place % 2;
  const Expr stored =
      Take(Reshape(builder.Wrap(table), {runs, kInterleavedRun}),
           {builder.Constant(Tensor::Of(DType::kI64, {kInterleavedRun}, order))}, 1);
  const Expr quads = Reshape(stored, {runs, 4, 4, 2});
  Node& view =
      builder.EmitNode(Op::kTranspose, {quads}, attr::Transpose{{0, 2, 1, 3}}, {quads->type});
  view.role = Role::kUndoesLayout;
  return Reshape(builder.Wrap(view.result()), table->shape());
}

// Those that differ from row to row between `start` and `end`, as a rotary embedding's do.
void InterleaveTables(Graph& graph, const Value* start, const Value* end,
                      absl::flat_hash_map<const Value*, Value*>& known) {
  constexpr int kMostSteps = 32;
  const int64_t width = start->shape().back().constant();
  if (width % kInterleavedRun != 0) return;
  const Walked transform = WalkUsers(start, kMostSteps, [&](const Node& node) {
    return FollowIf(std::ranges::count(node.operands, end) == 0);
  });
  for (Node* node : transform.followed) {
    for (size_t i = 0; IsElementwise(node->op) && i < node->operands.size(); ++i) {
      Value* table = node->operands[i];
      const int64_t elements = table->type.elements();
      if (elements <= width || table->shape().back() != width || !IsHalf(table->dtype()) ||
          BeforeViews(table)->type.elements() < elements || !IsWeight(table))
        continue;
      Builder builder(graph, *node, node->origins);
      if (!known.contains(table)) known[table] = Interleaved(builder, table);
      Graph::SetOperand(*node, i, known[table]);
    }
  }
}

Expr Unpermuted(Expr x, const std::vector<const Node*>& views) {
  for (const Node* view : views | std::views::reverse) {
    x = view->op == Op::kReshape ? Reshape(x, view->operands[0]->shape())
                                 : Transpose(x, InverseOrder(view->transpose().order));
  }
  return x;
}

void Join(Graph& graph, const Node& matmul, const std::vector<Section>& sections, Origins origins) {
  Builder builder(graph, graph.return_node(), std::move(origins));
  std::vector<std::vector<Node*>> readers;
  std::vector<Value*> parts;
  const int64_t rows = sections[0].result->type.elements() / sections[0].width;
  for (const Section& section : sections) {
    readers.push_back(section.result->users);
    const Expr part = Unpermuted(builder.Wrap(section.result), section.views);
    parts.push_back(Convert(Reshape(part, {rows, section.width}), DType::kF32));
  }
  const Expr columns = builder.Emit(Op::kConcat, std::move(parts), attr::Concat{1});
  columns->producer->role = Role::kColumnSections;
  const Expr joined = Convert(columns, sections[0].result->dtype());
  for (size_t i = 0; i < sections.size(); ++i) {
    Shape shape = matmul.result()->shape();
    shape.back() = sections[i].width;
    Expr x = Reshape(Slice(joined, 1, sections[i].first, sections[i].width), shape);
    for (const Node* view : sections[i].views)
      x = builder.Emit(view->op, {x}, view->attributes, view->result()->type);
    for (Node* reader : readers[i]) {
      const auto operand = std::ranges::find(reader->operands, sections[i].result);
      Graph::SetOperand(*reader, operand - reader->operands.begin(), x);
    }
  }
}

}  // namespace

void JoinSections(Graph& graph, PassContext& context) {
  std::vector<const Node*> matmuls;
  for (const Node& node : graph.nodes()) {
    // Sections replace sums in their registers, which must hold floats.
    if (TakesGeneratedEpilogue(node, context.options) && IsFloat(node.result()->dtype()) &&
        Widened(WholeOf(node)->dtype()) == DType::kF32 && !CutsOf(WholeOf(node)).empty())
      matmuls.push_back(&node);
  }
  absl::flat_hash_map<const Value*, Value*> tables;
  for (const Node* matmul : matmuls) {
    std::vector<Section> sections = CutsOf(WholeOf(*matmul));
    const absl::flat_hash_set<const Node*> after = NodesAfter(*matmul);
    Origins origins;
    std::vector<std::pair<const Value*, const Value*>> transforms;
    for (Section& section : sections) {
      Value* start = section.result;
      std::vector<const Node*> views;
      while (start->users.size() == 1 && Permutes(*start->users[0]))
        start = views.emplace_back(start->users[0])->result();
      if (Value* transform = TransformOf(start, after)) {
        section = {section.first, section.width, std::move(views), transform, true};
        Merge(origins, transform->producer->origins);
        transforms.emplace_back(start, transform);
      }
    }
    if (std::ranges::none_of(sections, &Section::transforms)) continue;
    Origins involved = origins;
    Merge(involved, matmul->origins);
    if (!context.Decide(step::kJoinSections, std::move(involved))) continue;
    for (const auto& [start, end] : transforms) {
      if (context.options.uses_wgmma() && !WantsMatVec(*matmul, context.options))
        InterleaveTables(graph, start, end, tables);
    }
    Join(graph, *matmul, sections, std::move(origins));
    graph.Sort();
  }
}

}  // namespace opf
