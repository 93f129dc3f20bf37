#include "ir/graph/walk.h"

#include <gmock/gmock.h>

#include "ir/graph/text.h"

namespace opf {
namespace {

constexpr std::string_view kDiamond = R"(graph(%x: f32[4]) {
    %a = exp(%x) %b = neg(%a) %c = abs(%a) %d = add(%b, %c) %y = relu(%d) return %y })";

Visit FindRelu(const Node& node) { return node.op == Op::kRelu ? Visit::kFound : Visit::kFollow; }

TEST(Walk, VisitsEachNodeOnceAndSaysWhenItsBoundCutIt) {
  const Graph graph = ParseGraph(kDiamond);
  const Walked whole = WalkUsers(graph.inputs()[0], 8, FindRelu);
  EXPECT_EQ(whole.found, graph.outputs()[0]->producer);
  EXPECT_EQ(whole.followed.size(), 4);

  const Walked cut = WalkUsers(graph.inputs()[0], 1, FindRelu);
  EXPECT_EQ(cut.found, nullptr);
  EXPECT_FALSE(cut.found_none());
}

TEST(Walk, AStopEndsOnlyItsOwnPath) {
  const Graph graph = ParseGraph(kDiamond);
  const auto find_exp_past = [&](auto is_open) {
    return WalkProducers(graph.outputs()[0], 8, [&](const Node& node) {
      return node.op == Op::kExp ? Visit::kFound : FollowIf(is_open(node.op));
    });
  };
  EXPECT_NE(find_exp_past([](Op op) { return op != Op::kNeg; }).found, nullptr);
  EXPECT_TRUE(find_exp_past([](Op op) { return op != Op::kAdd; }).found_none());
}

}  // namespace
}  // namespace opf
