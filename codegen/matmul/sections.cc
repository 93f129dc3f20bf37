#include "codegen/matmul/sections.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "codegen/matmul/choice.h"
#include "ir/graph/builder.h"
#include "ir/sizes/index_map.h"

namespace opf {
namespace {

struct Section {
  int64_t first, width;
  std::vector<const Node*> views;  // That only permute it.
  Value* result;                   // It has the shape that those give.
  bool mixes = false;
};

bool Permutes(const Node& node) { return node.op == Op::kReshape || node.op == Op::kTranspose; }

// The first value after a Concat into which all that follows from `start` flows together again.
Value* MixOf(Value* start, const absl::flat_hash_set<const Node*>& after_product) {
  constexpr size_t kMostNodes = 32;
  absl::flat_hash_set<const Value*> reached = {start};
  size_t open_uses = start->users.size();
  bool has_concat = false;
  for (auto node = std::next(start->producer->position); reached.size() < kMostNodes; ++node) {
    const auto is_reached = [&](const Value* value) { return reached.contains(value); };
    const auto is_elsewhere = [&](const Value* value) {
      return !is_reached(value) && after_product.contains(value->producer);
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
    if (user->attributes.steps != Ints(whole->type.rank(), 1) ||
        user->result()->type.elements() * whole->shape().back().constant() !=
            whole->type.elements() * width) {
      return {};
    }
    sections.push_back({user->attributes.offsets.back().constant(), width, {}, user->result()});
  }
  std::ranges::sort(sections, {}, &Section::first);
  int64_t end = 0;
  for (const Section& section : sections) {
    if (section.first != std::exchange(end, section.first + section.width)) return {};
  }
  return whole->shape().back() == end ? sections : std::vector<Section>();
}

// The product's result after the elementwise work that all its columns share.
Value* WholeOf(const Node& product) {
  Value* whole = product.result();
  while (whole->users.size() == 1 && IsElementwise(whole->users[0]->op) &&
         whole->users[0]->result()->shape() == whole->shape()) {
    whole = whole->users[0]->result();
  }
  return whole;
}

// All that need its result.
absl::flat_hash_set<const Node*> NodesAfter(const Node& product) {
  absl::flat_hash_set<const Node*> after = {&product};
  const auto is_after = [&](const Value* value) { return after.contains(value->producer); };
  for (auto node = product.position; node->op != Op::kReturn; ++node) {
    if (std::ranges::any_of(node->operands, is_after)) after.insert(&*node);
  }
  return after;
}

Expr Unpermuted(Expr x, const std::vector<const Node*>& views) {
  for (const Node* view : views | std::views::reverse) {
    x = view->op == Op::kReshape ? Reshape(x, view->operands[0]->shape())
                                 : Transpose(x, InverseOrder(view->attributes.axes));
  }
  return x;
}

void Join(Graph& graph, const Node& product, const std::vector<Section>& sections,
          Origins origins) {
  Builder builder(graph, graph.return_node(), std::move(origins));
  std::vector<std::vector<Node*>> readers;
  std::vector<Value*> parts;
  const int64_t rows = sections[0].result->type.elements() / sections[0].width;
  for (const Section& section : sections) {
    readers.push_back(section.result->users);
    const Expr part = Unpermuted(builder.Wrap(section.result), section.views);
    parts.push_back(Convert(Reshape(part, {rows, section.width}), DType::kF32));
  }
  const Expr joined = Convert(
      builder.Emit(Op::kConcat, std::move(parts), {.axes = {1}, .role = Role::kColumnSections}),
      sections[0].result->dtype());
  for (size_t i = 0; i < sections.size(); ++i) {
    Shape shape = product.result()->shape();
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
  std::vector<const Node*> products;
  for (const Node& node : graph.nodes()) {
    if (WantsGemm(node, context.options) && Widened(WholeOf(node)->dtype()) == DType::kF32 &&
        !CutsOf(WholeOf(node)).empty())
      products.push_back(&node);
  }
  for (const Node* product : products) {
    std::vector<Section> sections = CutsOf(WholeOf(*product));
    const absl::flat_hash_set<const Node*> after = NodesAfter(*product);
    Origins origins;
    for (Section& section : sections) {
      Value* start = section.result;
      std::vector<const Node*> views;
      while (start->users.size() == 1 && Permutes(*start->users[0]))
        start = views.emplace_back(start->users[0])->result();
      if (Value* mix = MixOf(start, after)) {
        section = {section.first, section.width, std::move(views), mix, true};
        Merge(origins, mix->producer->origins);
      }
    }
    if (std::ranges::none_of(sections, &Section::mixes)) continue;
    Origins involved = origins;
    Merge(involved, product->origins);
    if (!context.Decide(step::kJoinSections, std::move(involved))) continue;
    Join(graph, *product, sections, std::move(origins));
    graph.Sort();
  }
}

}  // namespace opf
