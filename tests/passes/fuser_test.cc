// What the fuser does with an emitter that it has never heard of.
#include "passes/fusion/fuser.h"

#include <gmock/gmock.h>

#include <array>

#include "codegen/emitters.h"
#include "ir/graph/text.h"

namespace opf {
namespace {

// Takes a matmul with any producers, each of which adds `producer_us`, and no epilogue.
class PrologueEmitter : public Emitter {
 public:
  explicit PrologueEmitter(double producer_us) : producer_us_(producer_us) {}

  EmitterKind kind() const override { return EmitterKind::kGemm; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& /*options*/) const override {
    return node.op == Op::kMatMul;
  }
  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& /*options*/) const override {
    if (region.nodes.back() != anchor) return RefuseEpilogue();
    return Cost{.time_us = 10 + producer_us_ * static_cast<double>(region.nodes.size() - 1)};
  }
  std::vector<Call> Emit(const Region& /*region*/, const Node* /*anchor*/,
                         const PassOptions& /*options*/) const override {
    return {};
  }

 private:
  double producer_us_;
};

// The ops of each fusion.
std::vector<std::vector<Op>> FuseAroundAMatMul(double producer_us) {
  Graph graph = ParseGraph(R"(graph(%x: f32[64,64], %w: f32[64,64]) {
      %r = relu(%x) %p = matmul(%r, %w) %y = tanh(%p) return %y })");
  const PrologueEmitter emitter(producer_us);
  const auto emitters = std::to_array<const Emitter*>({&emitter, &TheLoopEmitter()});
  PassContext context{{.device = DescribeTarget("h100")}};
  RunPasses({FusePass(emitters, std::make_shared<KnownEstimates>())}, graph, context);
  std::vector<std::vector<Op>> fusions;
  for (const Node& node : graph.nodes()) {
    if (node.op != Op::kFusion) continue;
    std::vector<Op>& ops = fusions.emplace_back();
    for (const Node* inner : Region::OfBody(*node.body()).nodes) ops.push_back(inner->op);
  }
  return fusions;
}

TEST(Fuser, MergesAProducerIntoAMatMulWhereThatSavesTime) {
  using Fusions = std::vector<std::vector<Op>>;
  EXPECT_EQ(FuseAroundAMatMul(0.1), (Fusions{{Op::kRelu, Op::kMatMul}, {Op::kTanh}}));
  EXPECT_EQ(FuseAroundAMatMul(50), (Fusions{{Op::kRelu}, {Op::kMatMul}, {Op::kTanh}}));
}

}  // namespace
}  // namespace opf
