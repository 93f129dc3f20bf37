// What becomes part of a convolution: of its weights, and of its kernel.
#include <gmock/gmock.h>

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "harness/conv_cases.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"

namespace opf {
namespace {

using absl::Substitute;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

struct ConvPlan {
  Compiled compiled;
  std::vector<std::string> kernels, rules, refusals;
};

ConvPlan PlanConv(const Case& test) {
  ConvPlan plan{Compile(ParseGraph(test.graph), {.passes = test.options}, DescribeTarget("h100"))};
  for (const Launch* launch : plan.compiled.plan.launches()) {
    const auto* kernel = std::get_if<KernelCall>(&launch->candidates.front());
    plan.kernels.push_back(kernel != nullptr ? kernel->name : "library");
  }
  for (const Remark& remark : plan.compiled.remarks) {
    if (remark.kind == Remark::Kind::kRewritten) plan.rules.push_back(remark.rule);
    if (remark.kind == Remark::Kind::kRefused) plan.refusals.push_back(remark.reason);
  }
  return plan;
}

// The convolution's result is %c: f16[64,32,60,60].
ConvPlan AfterConv(std::string_view after, const PassOptions& options = {}) {
  return PlanConv(
      {.graph = Substitute(R"(graph(%x: f16[64,64,62,62]) { %w = constant() : f16[32,64,3,3]
    %c = conv(%x, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[64,32,60,60] $0 return %y })",
                           after),
       .options = options});
}

std::string MaxPoolText(int size, int step) {
  return Substitute(
      "%v = window(%c) axes=[2,3] steps=[$1,$1] dilations=[1,1] : f16[64,32,$2,$2,$0,$0] %y = "
      "reducemax(%v) axes=[4,5]",
      size, step, (60 - size) / step + 1);
}

TEST(ConvTiles, TakeWhatClosesInAWindow) {
  for (const std::string& after :
       std::vector<std::string>{"%y = tanh(%c)", MaxPoolText(2, 2), MaxPoolText(3, 3),
                                "%y = transpose(%c) order=[0,2,3,1]",
                                "%m = reducemax(%c) axes=[1] %d = sub(%c, %m) %y = exp(%d)",
                                "%s = reducesum(%c) axes=[3] %y = sub(%c, %s)",
                                "%t = tanh(%c) %y = reducesum(%t) axes=[2,3]"}) {
    EXPECT_THAT(AfterConv(after).kernels, ElementsAre(HasSubstr("tile_conv"))) << after;
  }
}

TEST(ConvTiles, LeaveWhatReachesIntoOtherTiles) {
  const ConvPlan overlapping = AfterConv(MaxPoolText(3, 2));
  EXPECT_EQ(overlapping.kernels.size(), 2);
  EXPECT_THAT(overlapping.refusals, ElementsAre(HasSubstr("overlap")));
  EXPECT_EQ(AfterConv("%y = reducesum(%c) axes=[0]").kernels.size(), 2);
  // The maximum must be that of the rounded values.
  EXPECT_THAT(AfterConv("%m = reducemax(%c) axes=[2,3] %y = sub(%c, %m)").kernels,
              ElementsAre("tile_conv", HasSubstr("row_")));
}

TEST(ConvTiles, AreNotForTheUnfusedSideOrAnOverruledNode) {
  for (const PassOptions& options : {PassOptions{.fuse = false},
                                     {.matmul_backend = MatMulBackend::kLibrary},
                                     {.overruled = {0, 1, 2}}})
    EXPECT_THAT(AfterConv("%y = tanh(%c)", options).kernels, ElementsAre("library", "loop_tanh"));
}

TEST(ConvTiles, ACheapConvolutionRunsTwiceRatherThanStoreForANorm) {
  const ConvPlan plan = PlanConv(RepeatedConvolutions()[0]);
  EXPECT_THAT(plan.rules, Contains("convolve-twice"));
  int64_t bytes = 0;
  for (const Launch* launch : plan.compiled.plan.launches()) bytes += launch->cost.bytes;
  EXPECT_LT(bytes, 3 * plan.compiled.plan.output_types[0].bytes() / 2);
}

TEST(ConvTiles, TheSecondRunAppliesANormInOneStep) {
  EXPECT_THAT(PlanConv(RepeatedHalfConvolution("%y = tanh(%normed)")).kernels,
              ElementsAre(HasSubstr("take"), HasSubstr("reducesum"), HasSubstr("loop_"),
                          "tile_conv_mul_add_tanh"));
}

TEST(ConvTiles, AScaleThatMayBeInfiniteKeepsItsOwnStep) {
  Case test = RepeatedHalfConvolution("%y = mul(%normed, %last)");
  absl::StrReplaceAll({{"graph(", "graph(%last: f16[12,1,1], "}}, &test.graph);
  const ConvPlan plan = PlanConv(test);
  EXPECT_THAT(plan.rules, Contains("convolve-twice"));
  const Plan& launches = plan.compiled.plan;
  const auto is_input = [&](int buffer) {
    return launches.buffers[buffer].kind == Buffer::Kind::kInput;
  };
  EXPECT_EQ(std::ranges::count_if(launches.launches().back()->inputs, is_input), 3);
}

TEST(ConvTiles, TakeTheStatisticsOfShortRowsThatAreThenReducedAcross) {
  const ConvPlan plan = AfterConv(
      "%m = reducesum(%c) axes=[2,3] %d = sub(%c, %m) %t = tanh(%d) %y = reducemax(%t) axes=[1]");
  EXPECT_THAT(plan.kernels.front(), HasSubstr("reducesum"));
}

TEST(ChannelsLast, NoKernelOnlyTransposes) {
  const ConvPlan plan = PlanConv(Networks(/*large=*/true)[0]);
  EXPECT_THAT(plan.kernels, Contains(HasSubstr("tile_pad_window")));
  EXPECT_THAT(plan.kernels, Not(Contains("loop_transpose")));
}

TEST(ChannelsLast, AnEpilogueFollowsTheTransposeAtEveryBatch) {
  for (const int batch : {1, 2}) {
    const ConvPlan plan = PlanConv({Substitute(R"(graph(%x: f16[$0,3,40,40], %b: f16[32]) {
      %w = constant() : f16[32,3,3,3]
      %c = conv(%x, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[$0,32,40,40]
      %t = transpose(%c) order=[0,2,3,1] %y = add(%t, %b) return %y })",
                                               batch),
                                    Data::kRandom,
                                    {}});
    EXPECT_THAT(plan.kernels, ElementsAre("tile_conv_transpose_add")) << batch;
  }
}

TEST(ChannelsLast, FewChannelsOfManyPixelsAreNoMatmul) {
  const auto kernels = [](int channels, int side) {
    return PlanConv({Substitute(R"(graph(%x: f16[8,$1,$1,$0]) { %w = constant() : f16[24,$0,1,1]
      %image = transpose(%x) order=[0,3,1,2]
      %c = conv(%image, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[8,24,$1,$1]
      %y = transpose(%c) order=[0,2,3,1] return %y })",
                                channels, side),
                     Data::kRandom,
                     {.matmul_backend = MatMulBackend::kGenerated}})
        .kernels;
  };
  EXPECT_THAT(kernels(16, 56), ElementsAre(HasSubstr("conv")));
  EXPECT_THAT(kernels(64, 56), ElementsAre(HasSubstr("gemm")));
  EXPECT_THAT(kernels(16, 14), ElementsAre(HasSubstr("gemm")));
}

TEST(ChannelsLast, AProjectionToTokensIsAMatmul) {
  const Case test{R"(graph(%x: f16[2,14,14,128]) { %w = constant() : f16[32,128,1,1]
      %image = transpose(%x) order=[0,3,1,2]
      %c = conv(%image, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[2,32,14,14]
      %flat = reshape(%c) : f16[2,32,196] %y = transpose(%flat) order=[0,2,1] return %y })",
                  Data::kRandom,
                  {.matmul_backend = MatMulBackend::kGenerated}};
  const ConvPlan plan = PlanConv(test);
  EXPECT_THAT(plan.kernels, ElementsAre(HasSubstr("gemm")));
  const std::vector<Tensor> inputs = InputsFor(test);
  ExpectOutputs(test, Evaluate(plan.compiled.graph, inputs), ExpectedOutputs(test, inputs));
}

TEST(ChannelsLast, ASequenceIsReadAsWindowsToo) {
  const Case test = SequenceConvolution("f16");
  const ConvPlan plan = PlanConv(test);
  EXPECT_THAT(plan.kernels, ElementsAre(HasSubstr("tile_pad_window")));
  const std::vector<Tensor> inputs = InputsFor(test);
  ExpectOutputs(test, Evaluate(plan.compiled.graph, inputs), ExpectedOutputs(test, inputs));
}

TEST(ChannelsLast, ADepthwiseConvolutionStaysOutOfAPoolsKernel) {
  const ConvPlan plan = PlanConv({R"(graph(%x: f32[32,56,56,72]) { %w = constant() : f32[72,1,5,5]
    %image = transpose(%x) order=[0,3,1,2]
    %c = conv(%image, %w) pads=[2,2] strides=[2,2] dilations=[1,1] : f32[32,72,28,28]
    %r = relu(%c) %y = transpose(%r) order=[0,2,3,1] %z = reducesum(%y) axes=[1,2]
    return %y, %z })",
                                  Data::kRandom,
                                  {}});
  EXPECT_THAT(plan.kernels, ElementsAre(HasSubstr("loop_"), "row_reducesum"));
}

TEST(ConvRules, OnlyLargePatchesThatDoNotOverlapBecomeAMatMul) {
  Case test = LargePatches();
  EXPECT_THAT(PlanConv(test).rules, Contains("patches-as-product"));
  absl::StrReplaceAll({{"strides=[33,32]", "strides=[32,32]"}}, &test.graph);
  EXPECT_THAT(PlanConv(test).rules, Not(Contains("patches-as-product")));
}

// Also checks that the rewritten graph gives the same.
std::vector<std::string> RulesAround(std::string_view dtype, std::string_view conv,
                                     std::string_view scale, std::string_view outputs) {
  const Case test{.graph = Substitute(R"(graph(%x: $0[2,4,5]) {
    %zero = constant() values=[0] : $0[] %w = constant() values=[1,2,3,4,-1,-2,5,0.5] : $0[4,2,1]
    %s = constant() values=[$2] : $0[4,1] %b = constant() values=[1,2,3,4] : $0[4,1]
    $1 %shifted = sub(%c, %b) %scaled = mul(%shifted, %s) %y = add(%scaled, %b) return $3 })",
                                      dtype, conv, scale, outputs)};
  const ConvPlan plan = PlanConv(test);
  const std::vector<Tensor> inputs = InputsFor(test);
  ExpectOutputs(test, Evaluate(plan.compiled.graph, inputs), ExpectedOutputs(test, inputs));
  return plan.rules;
}

TEST(ConvRules, BatchNormAndZeroPaddingFold) {
  const std::string_view padded =
      "%p = pad(%x, %zero) before=[0,0,2] : f32[2,4,8] %c = conv(%p, %w) pads=[0] strides=[1] "
      "dilations=[1] : f32[2,4,8]";
  EXPECT_THAT(RulesAround("f32", padded, "2,-3,0.5,7", "%y"),
              testing::IsSupersetOf({"pad-into-conv", "affine-into-conv"}));
  const std::string_view transposed =
      "%c = convtranspose(%x, %w) pads=[0] strides=[2] dilations=[1] : f32[2,4,9]";
  EXPECT_THAT(RulesAround("f32", transposed, "2,-3,0.5,7", "%y"), Contains("affine-into-conv"));
  EXPECT_THAT(RulesAround("f32", transposed, "2,-3,0.5,7", "%y, %c"),
              Not(Contains("affine-into-conv")));
}

TEST(ConvRules, OtherPaddingAndScalesThatWouldOverflowStay) {
  const std::string_view ones =
      "%one = constant() values=[1] : f16[] %p = pad(%x, %one) before=[0,0,2] : f16[2,4,8] "
      "%c = conv(%p, %w) pads=[0] strides=[1] dilations=[1] : f16[2,4,8]";
  EXPECT_THAT(RulesAround("f16", ones, "2,-3,0.5,7", "%y"), Not(Contains("pad-into-conv")));
  const ConvPlan plan = PlanConv(
      {R"(graph(%x: f16[1,1,5]) { %w = constant() values=[1000] : f16[1,1,1] %s = constant() values=[1000] : f16[]
    %c = conv(%x, %w) pads=[0] strides=[1] dilations=[1] : f16[1,1,5] %y = mul(%c, %s) return %y })"});
  EXPECT_THAT(plan.rules, Not(Contains("affine-into-conv")));
}

TEST(ActivationRules, MishAsPyTorchSpellsItIsOneFunction) {
  const auto rules = [](int threshold) {
    return PlanConv({Substitute(R"(graph(%x: f32[100]) { %t = constant() values=[$0] : f32[]
      %a = abs(%x) %n = neg(%a) %e = exp(%n) %l = log1p(%e) %r = relu(%x) %s = add(%r, %l)
      %g = greater(%x, %t) %w = where(%g, %x, %s) %y = tanh(%w) return %y })",
                                threshold)})
        .rules;
  };
  EXPECT_THAT(rules(20), ElementsAre("drop-softplus-threshold", "merge-tanh-softplus"));
  EXPECT_THAT(rules(5), testing::IsEmpty());
}

}  // namespace
}  // namespace opf
