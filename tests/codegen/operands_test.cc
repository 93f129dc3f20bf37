// What Hopper's matmuls take into their kernels. The GPU tests run those kernels. Here the plans'
// graphs are evaluated, which checks the rewrites that lead to them.
#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "engine/pipelines.h"
#include "harness/image_cases.h"
#include "harness/operand_cases.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"

namespace opf {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::SizeIs;
using testing::StartsWith;

// Each launch's name and first variant.
std::vector<std::string> HopperKernels(const Case& test) {
  const Plan plan = PlanFor(test, DescribeTarget("h100"));
  std::vector<std::string> kernels;
  for (const Launch* launch : plan.launches())
    kernels.push_back(launch->name() + " " + Describe(launch->candidates.front()));
  return kernels;
}

void ExpectSameOnHopper(const Case& test) {
  SCOPED_TRACE(test.graph);
  const std::vector<Tensor> inputs = InputsFor(test);
  const Compiled compiled =
      Compile(ParseGraph(test.graph), {.passes = test.options}, DescribeTarget("h100"));
  ExpectOutputs(test, Evaluate(compiled.graph, inputs), ExpectedOutputs(test, inputs));
}

TEST(Operands, AConvolutionWithAStrideOfOneLoadsPatches) {
  EXPECT_THAT(HopperKernels(WindowLayer{.image = {17, 56, 56}, .taps = {3, 3}}.ToCase()),
              ElementsAre(HasSubstr("from patches")));
}

TEST(Operands, ElementwiseWorkMovesIntoA) {
  EXPECT_THAT(HopperKernels(NormalizedLayer("f16", 30001, 96, 128)), SizeIs(1));
  EXPECT_THAT(HopperKernels(ScaledImages(3000, 144, 40)), SizeIs(1));
}

TEST(Operands, OnlyANarrowPerceptronStaysOnChip) {
  EXPECT_THAT(HopperKernels(Perceptron("f16", 40001, 96, 384, 96)),
              ElementsAre(HasSubstr("two matmuls")));
  EXPECT_THAT(HopperKernels(Perceptron("f16", 40001, 512, 384, 512)), SizeIs(2));
}

TEST(Operands, ADepthwiseConvolutionFollowsANarrowPointwiseOne) {
  for (const Case& test : DepthwiseCases())
    EXPECT_THAT(HopperKernels(test), ElementsAre(HasSubstr("and depthwise"))) << test.graph;
  EXPECT_THAT(
      HopperKernels(ExpandedLayer{.image = {8, 28, 28}, .in = 512, .channels = 512}.ToCase()),
      SizeIs(2));
}

TEST(Operands, AnInvertedResidualIsOneKernel) {
  for (const bool large : {false, true}) {
    for (const Case& test : ProjectedDepthwiseCases(large))
      EXPECT_THAT(HopperKernels(test), ElementsAre(HasSubstr("depthwise and"))) << test.graph;
  }
  EXPECT_THAT(HopperKernels(
                  ExpandedLayer{.image = {8, 14, 14}, .in = 112, .channels = 672, .projected = 112}
                      .ToCase()),
              SizeIs(2));
}

TEST(Operands, ABottlenecksTailJoinsTheNextBlocksHead) {
  for (const Case& test : BottleneckCases())
    EXPECT_THAT(HopperKernels(test).back(), HasSubstr("two matmuls")) << test.graph;
}

TEST(Operands, AProjectedShortcutJoinsTheProductThatItIsAddedTo) {
  const Case test = ProjectedShortcut(30001);
  int64_t bytes = 0;
  for (const Plan plan = PlanFor(test, DescribeTarget("h100"));
       const Launch* launch : plan.launches())
    bytes += launch->cost.bytes;
  // The wide result takes 512 bytes a row, and a stored shortcut would take twice that more.
  EXPECT_LT(bytes, 30001 * 3 * 512);
  ExpectSameOnHopper(ProjectedShortcut(70));
}

TEST(Operands, AGatedActivationIsStoredOnceForAConvolution) {
  const Case test{R"(graph(%x: f16[2,16,40,40]) { %s = sigmoid(%x) %a = mul(%x, %s)
      %w = constant() : f16[8,16,3,3]
      %y = conv(%a, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[2,8,40,40] return %y })",
                  Data::kRandom,
                  {}};
  EXPECT_THAT(HopperKernels(test), ElementsAre(HasSubstr("sigmoid_mul"), StartsWith("tile_conv ")));
}

TEST(Operands, ASplitThatIsJoinedAgainIsNeverCopied) {
  EXPECT_THAT(HopperKernels(CrossStageBlock(80, 64, 2)),
              testing::AllOf(SizeIs(4), testing::Each(StartsWith("tile"))));
}

TEST(Layout, AGroupNormLeavesItsConvolutionsToTheGemm) {
  EXPECT_THAT(HopperKernels(NormedGroups("f16", 24, 320, 32)),
              testing::Each(Not(HasSubstr("cells"))));
}

TEST(Layout, TokensKeepTheirChannelsLast) {
  const Compiled compiled = Compile(ParseGraph(MixedTokens().graph),
                                    {.passes = MixedTokens().options}, DescribeTarget("h100"));
  EXPECT_THAT(ToText(compiled.graph),
              testing::AllOf(HasSubstr("axes=[2]"), Not(HasSubstr("axes=[1]"))));
}

TEST(Layout, WindowsThatDoNotOverlapAreRowsOfAGemm) {
  EXPECT_THAT(HopperKernels(WindowLayer{.image = {4, 128, 128},
                                        .in = 32,
                                        .out = 32,
                                        .taps = {8, 8},
                                        .stride = 8,
                                        .is_padded = false}
                                .ToCase()),
              testing::Each(Not(HasSubstr("cells"))));
}

TEST(Layout, AnotherLayoutGivesTheSameResults) {
  std::ranges::for_each(LayoutCases(), ExpectSameOnHopper);
}

TEST(Chunks, OnePassGivesTheMeanAndTheVariance) {
  for (const Case& test : ChunkedNormCases()) {
    const std::vector<std::string> kernels = HopperKernels(test);
    const auto reduces = [](const std::string& name) {
      return testing::Value(name, HasSubstr("reducesum"));
    };
    EXPECT_LE(std::ranges::count_if(kernels, reduces), 2) << testing::PrintToString(kernels);
  }
}

TEST(Operands, AGrowingConcatIsNeverCopied) {
  EXPECT_THAT(HopperKernels(DenseBlock("f16", 75)), testing::Each(Not(HasSubstr("concat"))));
}

TEST(Operands, AttentionLoadsItsBiasesByTma) {
  EXPECT_THAT(HopperKernels(WindowAttention(200, 49, 32)), ElementsAre(HasSubstr("bias by TMA")));
}

TEST(Operands, OddHeadsArePaddedInTheWeights) {
  const Case test = SelfAttention("f16", 40, 26);
  EXPECT_THAT(HopperKernels(test),
              ElementsAre(StartsWith("tile"), StartsWith("attention"), StartsWith("tile")));
  ExpectSameOnHopper(test);
}

TEST(Operands, GroupsAndPhasesAreRunsOfColumns) {
  std::mt19937 random(0);
  const auto pick = [&](int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random);
  };
  int in_parts = 0;
  for (int i = 0; i < 40; ++i) {
    PartsLayer layer{.image = {pick(1, 2), pick(4, 6)}, .in = 128, .out = 32, .taps = pick(1, 3)};
    if (i % 4 < 3) layer.image.push_back(pick(4, 7));
    layer.is_transposed = i % 3 > 0;
    layer.groups = layer.is_transposed ? 1 : 2;
    layer.stride = pick(1, 3);
    if (layer.is_transposed) layer.taps *= layer.stride;
    layer.pad = pick(0, layer.taps / 2);
    const Case test = layer.ToCase();
    in_parts += HopperKernels(test).front().starts_with("tile_partsgemm") ? 1 : 0;
    ExpectSameOnHopper(test);
  }
  EXPECT_GT(in_parts, 15);
}

TEST(Norms, NeedNoKernelInFrontOfAMatMul) {
  using enum NormedLayer::Ending;
  for (const auto& [layer, kernels] : std::vector<std::pair<NormedLayer, int>>{
           {{.rows = 300, .depth = 136, .columns = 72}, 1},
           {{.dtype = "bf16", .rows = 300, .depth = 64, .columns = 40, .centers = false}, 1},
           {{.rows = 300, .depth = 384, .columns = 64, .ending = kPostNorm}, 2},
           {{.rows = 70, .depth = 416, .columns = 64, .centers = false, .follows_layer = true},
            2}}) {
    EXPECT_THAT(HopperKernels(layer.ToCase()), SizeIs(kernels));
    EXPECT_THAT(HopperKernels(layer.ToCase()), testing::Contains(HasSubstr("normedgemm")));
    ExpectSameOnHopper(layer.ToCase());
  }
}

TEST(Norms, ALargeMatMulLeavesTheSumsOfLongRuns) {
  for (const Case& test : LongRunNormCases()) {
    const Plan plan = PlanFor(test, DescribeTarget("h100"));
    EXPECT_THAT(HopperKernels(test), testing::Each(StartsWith("tile"))) << test.graph;
    for (const Call& call : plan.launches()[0]->candidates)
      EXPECT_THAT(std::get<KernelCall>(call).source,
                  testing::ContainsRegex("kLeftRun = (128|192)"));
  }
  ExpectSameOnHopper(LongRunNormCases()[0]);
}

TEST(Norms, AnEpilogueTooLongForWideTilesLeavesTheRunsToAnotherKernel) {
  Case test = LongRunNormCases()[1];
  std::string steps = "%o0 = matmul(%none, %u)";
  for (int i = 0; i < 12; ++i) absl::SubstituteAndAppend(&steps, " %o$1 = sin(%o$0)", i, i + 1);
  test.graph =
      absl::StrReplaceAll(test.graph, {{"%o = matmul(%none, %u)", steps + " %o = neg(%o12)"}});
  EXPECT_THAT(HopperKernels(test), testing::Contains(StartsWith("row")));
}

TEST(Norms, KeepTheirKernelWhereThatIsFasterOrAskedFor) {
  const auto has_own_kernel = testing::Contains(StartsWith("row"));
  NormedLayer layer{.rows = 70, .depth = 416, .columns = 64, .follows_layer = true};
  EXPECT_THAT(HopperKernels(layer.ToCase()), has_own_kernel);
  layer.centers = false;
  Case test = layer.ToCase();
  test.options.takes_sizes = true;
  EXPECT_THAT(HopperKernels(test), has_own_kernel);
  test = NormedLayer{.rows = 300, .depth = 136, .columns = 72}.ToCase();
  test.options.strict = true;
  EXPECT_THAT(HopperKernels(test), has_own_kernel);
  layer = {.rows = 4001,
           .depth = 768,
           .columns = 200,
           .ending = NormedLayer::Ending::kPostNorm,
           .follows_layer = true};
  EXPECT_THAT(HopperKernels(layer.ToCase()), has_own_kernel);
  layer = {.rows = 4001, .depth = 768, .columns = 16384, .follows_layer = true};
  EXPECT_THAT(HopperKernels(layer.ToCase()), has_own_kernel);
}

TEST(Norms, AGainFarFromOneNeitherOverflowsNorLosesWeights) {
  for (const auto& [gain, alpha] : {std::pair("60000", "1e-6"), {"1e-7", "1e6"}}) {
    Case test = NormedLayer{.rows = 40, .depth = 64, .columns = 16}.ToCase();
    test.graph = absl::StrReplaceAll(
        test.graph,
        {{"%scaled = mul(%unit, %gain)", absl::Substitute("%size = constant() values=[$0] : f32[] "
                                                          "%scaled = mul(%unit, %size)",
                                                          gain)},
         {"add(%scaled, %shift)", "convert(%scaled) : f32[]"},
         {"alpha=0.0625", absl::StrCat("alpha=", alpha)}});
    EXPECT_THAT(HopperKernels(test), ElementsAre(HasSubstr("normedgemm")));
    ExpectSameOnHopper(test);
  }
}

TEST(Norms, ASwapOfBatchAndSequenceKeepsThemInTheMatMuls) {
  Case test = SelfAttention("f16", 40, 16);
  test.graph = absl::StrReplaceAll(
      test.graph,
      {{"graph(%x: f16[2,40,64]) {", R"(graph(%in: f16[40,2,64]) {
        %wide = convert(%in) : f32[] %square = mul(%wide, %wide) %squares = reducesum(%square) axes=[2]
        %count = constant() values=[64] : f32[] %mean = div(%squares, %count)
        %epsilon = constant() values=[1e-5] : f32[] %safe = add(%mean, %epsilon) %root = sqrt(%safe)
        %unit = div(%wide, %root) %normed = convert(%unit) : f16[] %x = transpose(%normed) order=[1,0,2])"},
       {"return %y", "%back = transpose(%y) order=[1,0,2] %z = add(%back, %in) return %z"}});
  EXPECT_THAT(HopperKernels(test),
              ElementsAre(HasSubstr("normedgemm"), StartsWith("attention"), StartsWith("tile")));
  ExpectSameOnHopper(test);
}

}  // namespace
}  // namespace opf
