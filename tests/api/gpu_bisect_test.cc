// Bisecting planted faults, on the CPU and on a GPU.
#include <gmock/gmock.h>

#include "diagnostics/compare/compare.h"
#include "frontend/tensors/tensor_files.h"
#include "harness/onnx_text.h"
#include "harness/scratch_folder.h"
#include "passes/rewrite/pattern.h"
#include "passes/rewrite/rewriter.h"
#include "runtime/cuda/devices.h"

namespace opf {
namespace {

// relu(x) / c = relu(x / c), which is false for a negative c.
template <bool kNamesRelu>
Replacement DivideUnderRelu(Rewriter& r) {
  using namespace pattern;
  Value* x = nullptr;
  Value* divisor = nullptr;
  if (!Is(Op::kDiv, Is(Op::kRelu, Any(x)), Any(divisor))(r.root())) return {};
  if (kNamesRelu) r.Absorb(r.operand(0));
  return Apply(Op::kRelu, r.Wrap(x) / r.Wrap(divisor));
}

// The CPU evaluates the graph, and a GPU runs the plan.
void SwapOperandsOfKernelWith(const std::vector<std::string>& names, Compiled& compiled) {
  const auto is_hit = [&](const Origins& origins) {
    return std::ranges::all_of(
        names, [&](const std::string& name) { return NodeNames{{name}}.IncludesAny(origins); });
  };
  for (Node& node : compiled.graph.nodes()) {
    if (node.op == Op::kFusion && is_hit(node.origins))
      std::swap(node.operands[0], node.operands[1]);
  }
  for (Step& step : compiled.plan.steps) {
    for (Launch& launch : std::get<Segment>(step).launches) {
      if (is_hit(launch.origins)) std::swap(launch.inputs[0], launch.inputs[1]);
    }
  }
}

class Bisecting : public testing::TestWithParam<const char*> {
 protected:
  using Words = std::vector<std::string>;

  void SetUp() override {
    if (GetParam() != std::string_view("cpu") && FindGpus().gpus.empty())
      GTEST_SKIP() << "there is no GPU";
    options.Set("device", GetParam());
    options.Set("products", "library");
    options.Set("bisect", "true");
    options.Set("reproducer", scratch / "small");
  }

  void PlantInKernelWith(const Words& names, bool PassOptions::* only_if = &PassOptions::fuse) {
    options.on_compiled = [=](Compiled& compiled, const PassOptions& used) {
      if (used.fuse && used.*only_if) SwapOperandsOfKernelWith(names, compiled);
    };
  }

  Bisection Bisected() const {
    const Comparison comparison = Compare(*model, options, {});
    EXPECT_EQ(comparison.verdict, Verdict::kMismatch);
    return comparison.bisection.value_or(Bisection());
  }

  // From its files alone.
  Verdict VerdictOn(const Reproducer& reproducer) const {
    const auto small = SourceModel::Load(reproducer.model);
    const Sample inputs = ReadInputFolder(*small, reproducer.model.parent_path());
    EXPECT_EQ(inputs.size(), small->inputs().size());
    Options again = options;
    again.bisect = false;
    return Compare(*small, again, ViewsOf(inputs)).verdict;
  }

  // Each divisor is a vector, which no built-in rule moves.
  std::shared_ptr<const SourceModel> model = SourceModel::FromBytes(OnnxFromText(R"(
    g (float[128,4] x, float[4,4] w) => (float[128,4] y)
        <float[4] up = {3, 5, 7, 9}, float[4] down = {3, -5, 7, 9}> {
      [first] p = MatMul(x, w)
      [tanh] t = Tanh(p)
      [relu1] r1 = Relu(t)
      [div1] h1 = Div(r1, up)
      [second] m = MatMul(h1, w)
      [gate] s = Sigmoid(m)
      [sub] d = Sub(s, h1)
      [relu2] r2 = Relu(d)
      [div2] h2 = Div(r2, down)
      [third] z = MatMul(h2, w)
      [sin] u = Sin(z)
      [neg] y = Neg(u)
    })"));
  ScratchFolder scratch;
  Options options;
};

TEST_P(Bisecting, LeavesARightResultAlone) {
  const Comparison comparison = Compare(*model, options, {});
  EXPECT_EQ(comparison.verdict, Verdict::kPassed);
  EXPECT_FALSE(comparison.bisection.has_value());
  EXPECT_FALSE(exists(options.reproducer));
}

TEST_P(Bisecting, NamesTheOneUseOfARuleThatIsWrong) {
  options.extra_passes = {
      RewritePass("extra", {{"divide-first", {Op::kDiv}, DivideUnderRelu<true>}})};
  const Bisection found = Bisected();
  ASSERT_TRUE(found.culprit && found.reproducer);
  EXPECT_EQ(found.culprit->rule, "divide-first");
  EXPECT_EQ(Names(found.culprit->origins), Words({"relu2", "div2"}));
  EXPECT_EQ(found.workaround, Words({"--disable-rule", "divide-first"}));
  EXPECT_EQ(Names(found.reproducer->nodes), Words({"relu2", "div2"}));
  EXPECT_EQ(VerdictOn(*found.reproducer), Verdict::kMismatch);
  options.extra_passes.clear();
  EXPECT_EQ(VerdictOn(*found.reproducer), Verdict::kPassed);
}

TEST_P(Bisecting, TheSmallModelGrowsUntilItShowsTheFault) {
  options.extra_passes = {RewritePass("extra", {{"wrong", {Op::kDiv}, DivideUnderRelu<false>}})};
  const Bisection found = Bisected();
  ASSERT_TRUE(found.culprit && found.reproducer);
  EXPECT_EQ(Names(found.culprit->origins), Words({"div2"}));
  EXPECT_EQ(Names(found.reproducer->nodes), Words({"relu2", "div2", "third"}));
  EXPECT_EQ(VerdictOn(*found.reproducer), Verdict::kMismatch);
}

TEST_P(Bisecting, NamesAWrongFusion) {
  PlantInKernelWith({"gate", "sub"});
  const Bisection found = Bisected();
  ASSERT_TRUE(found.culprit && found.reproducer);
  EXPECT_EQ(found.culprit->kind, Remark::Kind::kFused);
  EXPECT_EQ(Names(found.culprit->origins), Words({"gate", "sub"}));
  EXPECT_EQ(found.workaround, Words({"--isolate", "sub"}));
  EXPECT_EQ(Names(found.reproducer->nodes), Words({"gate", "sub"}));
  EXPECT_EQ(VerdictOn(*found.reproducer), Verdict::kMismatch);
}

TEST_P(Bisecting, EachTrialTakesTheFirstDecisionsOfTheWholePlan) {
  std::vector<std::vector<Words>> trials;
  options.reproducer.clear();
  options.on_compiled = [&](Compiled& compiled, const PassOptions& used) {
    if (!used.fuse || !used.switches.isolated.patterns.empty()) return;
    SwapOperandsOfKernelWith({"gate", "sub"}, compiled);
    EXPECT_EQ(compiled.graph.outputs().size(), 1);
    std::vector<Words>& decisions = trials.emplace_back();
    for (const Remark& remark : compiled.remarks) {
      if (remark.decision > 0) decisions.push_back(Names(remark.origins));
    }
  };
  EXPECT_EQ(Bisected().cause, Bisection::Cause::kDecision);
  ASSERT_GT(trials.size(), 3);
  for (const std::vector<Words>& trial : trials)
    EXPECT_EQ(std::ranges::mismatch(trial, trials[0]).in1, trial.end());
}

TEST_P(Bisecting, BlamesTheTunerIfTheUntunedPlanPasses) {
  PlantInKernelWith({"gate", "sub"}, &PassOptions::tunes);
  const Bisection found = Bisected();
  EXPECT_EQ(found.cause, Bisection::Cause::kTuning);
  EXPECT_EQ(found.workaround, Words({"--no-tune"}));
}

TEST_P(Bisecting, BlamesNoDecisionForAKernelThatIsWrongByItself) {
  PlantInKernelWith({"sub"});
  const Bisection found = Bisected();
  EXPECT_EQ(found.cause, Bisection::Cause::kNoDecision);
  EXPECT_FALSE(found.culprit.has_value());
  EXPECT_EQ(found.workaround, Words());
}

INSTANTIATE_TEST_SUITE_P(Devices, Bisecting, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace opf
