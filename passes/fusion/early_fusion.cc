#include "passes/fusion/early_fusion.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "ir/graph/convolution.h"
#include "ir/graph/walk.h"
#include "ir/sizes/index_map.h"
#include "passes/fusion/affine_steps.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr size_t kMostFollowers = 96;
constexpr int kMostCopiedProducers = 8;
// A row kernel reads a shorter row once, whatever it reduces.
constexpr int64_t kLongRow = 16384;

bool MayBeInEpilogue(const Node& node) {
  if (node.op == Op::kReturn || node.result()->type.elements() == 0) return false;
  return IsElementwise(node.op) || IsView(node.op) || IsReduce(node.op) || IsPlaneReduction(node) ||
         node.op == Op::kConcat || node.op == Op::kPad;
}

bool AreKeptApart(const Node& node, const Node& anchor, const PassOptions& options) {
  const NodeNames& isolated = options.switches.isolated;
  return node.origins != anchor.origins &&
         (isolated.IncludesAny(node.origins) ||
          (!IsView(node.op) && isolated.IncludesAny(anchor.origins)));
}

void CopyProducers(Graph& graph, Node& user, size_t operand,
                   absl::FunctionRef<bool(const Value*)> accepts, int& budget,
                   std::vector<const Node*>& copies) {
  Node& producer = *user.operands[operand]->producer;
  if (budget == 0 || !accepts(user.operands[operand])) return;
  --budget;
  Node& copy = graph.InsertCopy(user, producer, producer.operands);
  Graph::SetOperand(user, operand, copy.result());
  graph.EraseIfDead(producer);
  for (size_t i = 0; i < copy.operands.size(); ++i)
    CopyProducers(graph, copy, i, accepts, budget, copies);
  copies.push_back(&copy);
}

class EarlyFuser {
 public:
  EarlyFuser(Graph& graph, PassContext& context, const EarlyEmitter& emitter)
      : graph_(graph), context_(context), emitter_(emitter) {
    Number();
  }

  void Fuse(Node& anchor, bool may_repeat = true) {
    options_ = context_.options.For(anchor.origins);
    std::vector<const Node*> members = emitter_.TakePrologue(graph_, anchor, options_);
    const std::vector<Node*> followers = ChooseFollowers(anchor, members);
    Node* second = may_repeat ? RepeatIfCheaper(members, followers) : nullptr;
    const auto is_outside_view = [&](const Value* value) {
      const Op op = value->producer->op;
      return (IsView(op) || (op == Op::kConvert && !IsHalf(value->dtype()))) &&
             std::ranges::count(followers, value->producer) == 0 &&
             !AreKeptApart(*value->producer, anchor, options_);
    };
    for (Node* node : followers) {
      for (size_t i = 0; node != &anchor && i < node->operands.size(); ++i) {
        int budget = kMostCopiedProducers;
        CopyProducers(graph_, *node, i, is_outside_view, budget, members);
      }
      members.push_back(node);
    }
    const Region region = Region::Of(members, Region::Literals::kInside);
    const int place = PlaceOf(*followers.back());
    order_[&Outline(graph_, region, *followers.back(), emitter_.kind())] = place;
    // Erasing one erases only earlier ones.
    for (const Node* member : members) graph_.EraseIfDead(*member->position);
    if (second == nullptr) return;
    graph_.EraseDeadNodes();
    // In fp32, the mean times the scale might overflow.
    if (!options_.strict && second->operands[0]->dtype() == DType::kF16) {
      MergeAffineSteps(graph_, Followers(*second, /*own_only=*/false));
      graph_.EraseDeadNodes();
      Number();
    }
    Fuse(*second, /*may_repeat=*/false);
  }

 private:
  // How many followers to take, and why the next one stays outside.
  struct Cut {
    size_t count = 0;
    std::optional<Refusal> refusal;
  };

  void Number() {
    order_.clear();
    first_unnumbered_ = graph_.next_id();
    for (const Node& node : graph_.nodes()) order_.emplace(&node, order_.size());
  }

  std::vector<Node*> ChooseFollowers(Node& anchor, const std::vector<const Node*>& prologue) {
    std::vector<Node*> followers = Followers(anchor, /*own_only=*/!options_.fuse);
    const auto [count, refusal] = BestCut(prologue, followers);
    Origins origins;
    for (const Node* node : std::span(followers).first(count)) Merge(origins, node->origins);
    if (origins != anchor.origins && !context_.Decide(kFuseRule, std::move(origins))) {
      followers = Followers(anchor, /*own_only=*/true);
      followers.resize(BestCut(prologue, followers).count);
      return followers;
    }
    if (count < followers.size() && options_.fuse) {
      Origins sides = followers[count - 1]->origins;
      Merge(sides, followers[count]->origins);
      context_.remarks.push_back(
          {Remark::Kind::kRefused, std::string(kFuseRule), std::move(sides),
           refusal ? refusal->reason : "tiles that hold its windows would be slower",
           emitter_.RefuseEpilogue().advice});
    }
    followers.resize(count);
    return followers;
  }

  // A norm needs its statistics before it can begin. Rather than store the values for it, a cheap
  // anchor computes them again. Returns that second anchor.
  Node* RepeatIfCheaper(std::vector<const Node*> members, const std::vector<Node*>& followers) {
    members.insert(members.end(), followers.begin(), followers.end());
    Region region = Region::Of(members, Region::Literals::kInside);
    const auto is_stored = [](const Value* output) { return !IsPlaneReduction(*output->producer); };
    if (region.outputs.size() < 2 || std::ranges::count_if(region.outputs, is_stored) != 1)
      return nullptr;
    Value* stored = *std::ranges::find_if(region.outputs, is_stored);
    std::vector<Node*> readers = stored->users;
    std::erase_if(readers, [&](const Node* user) { return std::ranges::count(members, user) > 0; });
    if (!std::ranges::all_of(readers, [](const Node* reader) { return MayBeInEpilogue(*reader); }))
      return nullptr;
    const auto time_us = [&] {
      const OrRefusal<Cost> cost = emitter_.Weigh(region, followers[0], options_);
      return cost ? cost->time_us : HUGE_VAL;
    };
    const DeviceDescription& device = options_.device;
    const double storing_us = time_us() + device.StreamingUs(2 * stored->type.bytes());
    std::erase(region.outputs, stored);
    if (2 * time_us() + device.MemoryUs(stored->type.bytes() / 2) >= storing_us) return nullptr;

    Node& first_reader =
        *std::ranges::min(readers, {}, [&](const Node* reader) { return PlaceOf(*reader); });
    absl::flat_hash_map<const Value*, Value*> copies;
    for (const Node* node : members) {
      std::vector<Value*> operands = node->operands;
      for (Value*& operand : operands)
        operand = copies.contains(operand) ? copies[operand] : operand;
      copies[node->result()] = graph_.InsertCopy(first_reader, *node, std::move(operands)).result();
    }
    for (Node* reader : readers)
      Graph::SetOperand(*reader,
                        std::ranges::find(reader->operands, stored) - reader->operands.begin(),
                        copies[stored]);
    Node* second = copies[followers[0]->result()]->producer;
    std::vector<const Node*> prologue;
    for (const Node* node : std::span(members).first(members.size() - followers.size()))
      prologue.push_back(copies[node->result()]->producer);
    for (const Value* total : region.outputs) graph_.EraseIfDead(*copies[total]->producer);
    Number();
    // Stored after all, the values would also be rounded, unlike those of the statistics.
    if (!WouldStore(std::move(prologue), *second, copies[stored]) &&
        context_.Decide(step::kConvolveTwice, followers[0]->origins))
      return second;
    Graph::ReplaceUses(copies[stored], stored);
    graph_.EraseIfDead(*copies[stored]->producer);
    Number();
    return nullptr;
  }

  bool WouldStore(std::vector<const Node*> members, Node& anchor, const Value* value) {
    const std::vector<Node*> followers = Followers(anchor, /*own_only=*/false);
    const auto taken = std::span(followers).first(BestCut(members, followers).count);
    members.insert(members.end(), taken.begin(), taken.end());
    return std::ranges::count(taken, value->producer) == 0 ||
           std::ranges::count(Region::Of(members, Region::Literals::kInside).outputs,
                              BeforeViews(value), BeforeViews<const Value>) > 0;
  }

  // A copy that was made since they were numbered lies in front of the node that it was made for.
  int PlaceOf(const Node& node) const {
    auto numbered = node.position;
    while (numbered->id >= first_unnumbered_ && numbered->op != Op::kFusion) ++numbered;
    return order_.at(&*numbered);
  }

  // The anchor and what depends on it, in order, up to the first node that no epilogue takes.
  // So whatever else reads a part of them comes after that part.
  std::vector<Node*> Followers(Node& anchor, bool own_only) const {
    std::vector<Node*> followers = {&anchor};
    std::map<std::pair<int, int>, Node*> pending;
    while (followers.size() < kMostFollowers) {
      for (Node* user : followers.back()->result()->users)
        pending[{PlaceOf(*user), -user->id}] = user;
      Node* next = pending.extract(pending.begin()).mapped();
      const bool is_own = next->origins == anchor.origins;
      // The next convolution reads through it, and so finds its channels last.
      if (next->op == Op::kTranspose &&
          std::ranges::any_of(next->result()->users, IsConv, &Node::op))
        break;
      if (!MayBeInEpilogue(*next) || (own_only && !is_own) || AreKeptApart(*next, anchor, options_))
        break;
      followers.push_back(next);
    }
    return followers;
  }

  // What the followers from `cut` on would take in kernels of their own, beyond their arithmetic.
  double RestUs(const std::vector<Node*>& followers, size_t cut, int64_t stored) const {
    if (cut == followers.size()) return 0;
    int64_t bytes = stored + followers.back()->result()->type.bytes();
    bool follows_rows = false;
    for (const Node* node : std::span(followers).subspan(cut)) {
      if (IsPlaneReduction(*node)) {
        follows_rows =
            node->operands[0]->type.elements() <= kLongRow * node->result()->type.elements();
        if (!follows_rows) bytes += stored / 2;
      } else if (IsReduce(node->op) && std::exchange(follows_rows, false)) {
        // The row kernel must store its result for a reduction across the rows.
        bytes += 2 * std::min(stored, node->operands[0]->type.bytes());
      }
    }
    // Pools and strided rows reach about two thirds of the speed of memory, and less if they must
    // change the layout too.
    const auto rest = std::span(followers).subspan(cut);
    const auto moves = std::ranges::find_if_not(rest, IsElementwise, &Node::op);
    const bool transposes = moves != rest.end() && (*moves)->op == Op::kTranspose;
    return options_.device.StreamingUs(bytes * 3 / 2) * (transposes ? 2 : 1);
  }

  Cut BestCut(std::vector<const Node*> members, const std::vector<Node*>& followers) {
    const EarlyEmitter::EpilogueWeigher weigh = emitter_.WeighEpilogues(*followers[0], options_);
    Cut best;
    double best_us = HUGE_VAL;
    for (size_t count = 1; count <= followers.size(); ++count) {
      members.push_back(followers[count - 1]);
      const Region region = Region::Of(members, Region::Literals::kInside);
      const OrRefusal<double> kernel_us = weigh(region);
      if (!kernel_us) {
        // A view of windows is refused only for want of its reduction.
        if (!best.refusal && !IsView(members.back()->op)) best.refusal = kernel_us.refusal();
        continue;
      }
      const double time_us = *kernel_us + RestUs(followers, count, region.stored_bytes());
      if (time_us > best_us) continue;
      best = {count};
      best_us = time_us;
    }
    if (best.count == 0)
      throw InternalError(Describe(followers[0]->origins), ": ", best.refusal.value().reason);
    return best;
  }

  Graph& graph_;
  PassContext& context_;
  const EarlyEmitter& emitter_;
  absl::flat_hash_map<const Node*, int> order_;
  int first_unnumbered_ = 0;
  PassOptions options_;  // Of the anchor in hand.
};

}  // namespace

bool IsPlaneReduction(const Node& node) {
  if (node.op == Op::kComposite) return node.role == Role::kSquaredDeviations;
  if (!IsReduce(node.op) || node.op == Op::kReduceProd || node.result()->type.elements() == 0 ||
      Widened(node.result()->dtype()) != DType::kF32) {
    return false;
  }
  const IndexMap reduced = SplitAxes(node.operands[0]->type.sizes(), node.reduce().axes).reduced;
  return reduced.extent() > kLongestWindowReduction && reduced.axes.size() == 1 &&
         reduced.axes[0].stride == 1;
}

std::vector<const Node*> CopyPrologue(Graph& graph, Node& anchor, size_t operand,
                                      absl::FunctionRef<bool(const Value*)> accepts,
                                      const PassOptions& options) {
  std::vector<const Node*> copies;
  int budget = kMostCopiedProducers;
  const auto is_prologue = [&](const Value* value) {
    return accepts(value) && !AreKeptApart(*value->producer, anchor, options);
  };
  CopyProducers(graph, anchor, operand, is_prologue, budget, copies);
  return copies;
}

void FuseEarly(Graph& graph, PassContext& context, const EarlyEmitter& emitter) {
  std::vector<Node*> anchors;
  for (Node& node : graph.nodes()) {
    if (emitter.IsAnchor(node, context.options)) anchors.push_back(&node);
  }
  if (anchors.empty()) return;
  EarlyFuser fuser(graph, context, emitter);
  for (Node* anchor : anchors) fuser.Fuse(*anchor);
}

}  // namespace opf
