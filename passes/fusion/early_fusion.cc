#include "passes/fusion/early_fusion.h"

#include <algorithm>
#include <map>

#include "absl/container/flat_hash_map.h"
#include "codegen/scalar/roofline.h"
#include "codegen/conv/schedule.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr size_t kMostFollowers = 96;
constexpr size_t kMostConvOutputs = 4;
constexpr int kMostPrologueNodes = 8;
// A row kernel reads a shorter row once, whatever it reduces.
constexpr int64_t kLongRow = 16384;

bool MayFollowConv(const Node& node) {
  if (node.op == Op::kReturn || node.result()->type.elements() == 0) return false;
  return IsElementwise(node.op) || IsView(node.op) || IsReduce(node.op) || IsTotal(node) ||
         node.op == Op::kConcat || node.op == Op::kPad;
}

bool FollowsMatMul(const Value* value, int steps) {
  const Node& node = *value->producer;
  const auto follows = [&](const Value* operand) {
    return operand->type.elements() == value->type.elements() && FollowsMatMul(operand, steps - 1);
  };
  return node.op == Op::kMatMul ||
         (steps > 0 && IsElementwise(node.op) && std::ranges::any_of(node.operands, follows));
}

// Whether the gather, which reads most elements more than once, should compute `value` itself.
bool IsCheapToRepeat(const Value* value) {
  const Node& node = *value->producer;
  if (IsView(node.op)) return true;
  // An epilogue does it once.
  if (FollowsMatMul(value, kMostPrologueNodes)) return false;
  if (node.op == Op::kConvert) return true;
  const bool is_cheap = node.op == Op::kPad || (IsElementwise(node.op) && Info(node.op).cost == 1);
  return is_cheap && value->users.size() == 1 && node.operands[0]->type.elements() > 0;
}

class ConvFuser {
 public:
  ConvFuser(Graph& graph, PassContext& context) : graph_(graph), context_(context) { Number(); }

  void Fuse(Node& conv, bool may_repeat = true) {
    std::vector<const Node*> members;
    int budget = kMostPrologueNodes;
    options_ = context_.options.For(conv.origins);
    const auto is_prologue = [&](const Value* value) {
      return IsCheapToRepeat(value) && !AreKeptApart(*value->producer, conv);
    };
    CopyProducers(conv, 0, is_prologue, budget, members);
    const std::vector<Node*> followers = ChooseFollowers(conv, members);
    Node* second = may_repeat ? RepeatIfCheaper(members, followers) : nullptr;
    for (Node* node : followers) {
      for (size_t i = 0; node != &conv && i < node->operands.size(); ++i) {
        const auto is_outside_view = [&](const Value* value) {
          const Op op = value->producer->op;
          return (IsView(op) || (op == Op::kConvert && !IsHalf(value->dtype()))) &&
                 std::ranges::count(followers, value->producer) == 0 &&
                 !AreKeptApart(*value->producer, conv);
        };
        CopyProducers(*node, i, is_outside_view, budget = kMostPrologueNodes, members);
      }
      members.push_back(node);
    }
    const Region region = Region::Of(members, Region::Literals::kInside);
    order_[&Outline(graph_, region, *followers.back(), "tile")] = order_.at(followers.back());
    graph_.EraseDeadNodes();
    if (second != nullptr) Fuse(*second, /*may_repeat=*/false);
  }

 private:
  void Number() {
    order_.clear();
    for (const Node& node : graph_.nodes()) order_.emplace(&node, order_.size());
  }

  bool AreKeptApart(const Node& node, const Node& conv) const {
    const NodeNames& isolated = options_.switches.isolated;
    return node.origins != conv.origins &&
           (isolated.IncludesAny(node.origins) ||
            (!IsView(node.op) && isolated.IncludesAny(conv.origins)));
  }

  std::vector<Node*> ChooseFollowers(Node& conv, const std::vector<const Node*>& prologue) {
    std::vector<Node*> followers = Followers(conv, /*own_only=*/!options_.fuse);
    const auto [cut, reason] = BestCut(prologue, followers);
    Origins origins;
    for (const Node* node : std::span(followers).first(cut)) Merge(origins, node->origins);
    if (origins != conv.origins && !context_.Decide(kFuseRule, std::move(origins))) {
      followers = Followers(conv, /*own_only=*/true);
      followers.resize(BestCut(prologue, followers).first);
      return followers;
    }
    if (cut < followers.size() && options_.fuse) {
      Origins sides = followers[cut - 1]->origins;
      Merge(sides, followers[cut]->origins);
      context_.remarks.push_back(
          {Remark::Kind::kRefused, std::string(kFuseRule), std::move(sides), reason,
           "an epilogue takes elementwise work, pools whose windows neither overlap nor are "
           "padded, and reductions over the channels or over whole planes"});
    }
    followers.resize(cut);
    return followers;
  }

  // A norm needs its totals before it can begin. Rather than store the values for it, a cheap
  // convolution computes them again. Returns that second convolution.
  Node* RepeatIfCheaper(std::vector<const Node*> members, const std::vector<Node*>& followers) {
    members.insert(members.end(), followers.begin(), followers.end());
    Region region = Region::Of(members, Region::Literals::kInside);
    const auto is_stored = [](const Value* output) { return !IsTotal(*output->producer); };
    if (region.outputs.size() < 2 || std::ranges::count_if(region.outputs, is_stored) != 1)
      return nullptr;
    Value* stored = *std::ranges::find_if(region.outputs, is_stored);
    std::vector<Node*> readers = stored->users;
    std::erase_if(readers, [&](const Node* user) { return std::ranges::count(members, user) > 0; });
    if (!std::ranges::all_of(readers, [](const Node* reader) { return MayFollowConv(*reader); }))
      return nullptr;
    const auto time_us = [&] {
      return ScheduleTileConv(region, *followers[0], options_).tilings[0].time_us;
    };
    const double storing_us =
        time_us() + StreamingUs(2 * stored->type.bytes(), context_.options.device);
    std::erase(region.outputs, stored);
    if (2 * time_us() + StreamingUs(stored->type.bytes() / 2, context_.options.device) >=
            storing_us ||
        !context_.Decide(step::kConvolveTwice, followers[0]->origins))
      return nullptr;

    Node& first_reader =
        *std::ranges::min(readers, {}, [&](const Node* reader) { return order_.at(reader); });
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
    Number();
    return second;
  }

  // Gives `user` its own copy of the nodes in front of an operand, as far as `accepts` does.
  void CopyProducers(Node& user, size_t operand, const std::function<bool(const Value*)>& accepts,
                     int& budget, std::vector<const Node*>& copies) {
    Node& producer = *user.operands[operand]->producer;
    if (budget == 0 || !accepts(user.operands[operand])) return;
    --budget;
    Node& copy = graph_.InsertCopy(user, producer, producer.operands);
    Graph::SetOperand(user, operand, copy.result());
    graph_.EraseIfDead(producer);
    order_[&copy] = order_.at(&user);
    for (size_t i = 0; i < copy.operands.size(); ++i)
      CopyProducers(copy, i, accepts, budget, copies);
    copies.push_back(&copy);
  }

  // The convolution and what depends on it, in order, up to the first node that no epilogue takes.
  // So whatever else reads a part of them comes after that part.
  std::vector<Node*> Followers(Node& conv, bool own_only) const {
    std::vector<Node*> followers = {&conv};
    std::map<std::pair<int, int>, Node*> pending;
    while (followers.size() < kMostFollowers) {
      for (Node* user : followers.back()->result()->users)
        pending[{order_.at(user), -user->id}] = user;
      Node* next = pending.extract(pending.begin()).mapped();
      const bool is_own = next->origins == conv.origins;
      // The next convolution reads through it, and so finds its channels last.
      if (next->op == Op::kTranspose &&
          std::ranges::any_of(next->result()->users, IsConv, &Node::op))
        break;
      if (!MayFollowConv(*next) || (own_only && !is_own) || AreKeptApart(*next, conv)) break;
      followers.push_back(next);
    }
    return followers;
  }

  // What the followers from `cut` on would take in kernels of their own, beyond their arithmetic.
  double RestUs(const std::vector<Node*>& followers, size_t cut, int64_t stored) const {
    if (cut == followers.size()) return 0;
    int64_t bytes = stored + followers.back()->result()->type.bytes();
    for (const Node* node : std::span(followers).subspan(cut)) {
      if (IsTotal(*node) &&
          node->operands[0]->type.elements() > kLongRow * node->result()->type.elements())
        bytes += stored / 2;
    }
    // Pools and strided rows reach about two thirds of the speed of memory, and less if they must
    // change the layout too.
    const auto rest = std::span(followers).subspan(cut);
    const auto moves = std::ranges::find_if_not(rest, IsElementwise, &Node::op);
    const bool transposes = moves != rest.end() && (*moves)->op == Op::kTranspose;
    return StreamingUs(bytes * 3 / 2, context_.options.device) * (transposes ? 2 : 1);
  }

  // A kernel's arithmetic is left out, since it has to be done in one kernel or another.
  double KernelUs(ConvProblem problem) {
    const int64_t stored = std::exchange(problem.stored_bytes, 0);
    problem.epilogue.instructions = problem.epilogue.held = 0;
    const bool totals = problem.epilogue.has_totals();
    const auto [known, is_new] = times_.try_emplace(
        {problem.epilogue.window, totals, problem.epilogue.stores_channels_last});
    if (is_new) {
      const std::vector<ConvTiling> tilings = ChooseConvTilings(problem, options_);
      known->second = tilings.empty() ? HUGE_VAL : tilings[0].time_us;
    }
    if (known->second == HUGE_VAL) throw Refusal("no tile of the convolution holds a whole window");
    return known->second + StreamingUs(stored, context_.options.device) +
           (totals ? StreamingUs(0, context_.options.device) : 0);
  }

  // How many followers to take, and why the next one stays outside.
  std::pair<size_t, std::string> BestCut(std::vector<const Node*> members,
                                         const std::vector<Node*>& followers) {
    times_.clear();
    size_t best = 0;
    double best_us = HUGE_VAL;
    std::string reason;
    for (size_t cut = 1; cut <= followers.size(); ++cut) {
      members.push_back(followers[cut - 1]);
      const Region region = Region::Of(members, Region::Literals::kInside);
      if (region.outputs.size() > kMostConvOutputs) continue;
      try {
        const ConvProblem problem = DescribeTileConv(region, *followers[0], options_);
        const double time_us = KernelUs(problem) + RestUs(followers, cut, problem.stored_bytes);
        if (time_us > best_us) continue;
        best = cut;
        best_us = time_us;
        reason.clear();
      } catch (const Refusal& refusal) {
        // A view of windows is refused only for want of its reduction.
        if (reason.empty() && !IsView(followers[cut - 1]->op)) reason = refusal.what();
      }
    }
    if (best == 0) throw InternalError(Describe(followers[0]->origins), ": ", reason);
    return {best, reason.empty() ? "tiles that hold its windows would be slower" : reason};
  }

  Graph& graph_;
  PassContext& context_;
  absl::flat_hash_map<const Node*, int> order_;
  // Of the convolution in hand.
  PassOptions options_;
  std::map<std::tuple<Box, bool, bool>, double> times_;
};

}  // namespace

void FuseConvolutions(Graph& graph, PassContext& context) {
  std::vector<Node*> convolutions;
  for (Node& node : graph.nodes()) {
    if (IsTileConv(node)) convolutions.push_back(&node);
  }
  ConvFuser fuser(graph, context);
  for (Node* conv : convolutions) fuser.Fuse(*conv);
}

}  // namespace opf
