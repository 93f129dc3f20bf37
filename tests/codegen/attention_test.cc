// Which graphs become attention, and what is left around it.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "engine/runners/staging_buffers.h"
#include "harness/attention_cases.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"
#include "support/error.h"

namespace opf {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

Compiled CompileCase(const Case& test) {
  return Compile(ParseGraph(test.graph), {.passes = test.options}, DescribeTarget("h100"));
}

std::vector<std::string> EmittersOf(const Case& test) {
  std::vector<std::string> emitters;
  for (const Compiled compiled = CompileCase(test); const Launch* launch : compiled.plan.launches())
    emitters.emplace_back(Name(launch->emitter));
  return emitters;
}

Case Edited(Case test, std::string_view before, std::string_view after) {
  EXPECT_EQ(absl::StrReplaceAll({{before, after}}, &test.graph), 1) << before;
  return test;
}

std::string WhyNoAttention(const Case& test) {
  for (const Remark& remark : CompileCase(test).remarks) {
    if (remark.rule == "attention") return remark.reason;
  }
  return "no remark";
}

TEST(Attention, EveryCaseIsOneSuchKernel) {
  for (const auto& cases : {AttentionCases(false), AttentionCases(true), LargeHeadCases()}) {
    for (const Case& test : cases)
      EXPECT_THAT(EmittersOf(test), Contains("attention").Times(1)) << test.graph;
  }
}

TEST(Attention, ItsBodyMeansWhatTheGraphDid) {
  for (const Case& test : AttentionCases(false)) {
    SCOPED_TRACE(test.graph);
    const std::vector<Tensor> inputs = InputsFor(test);
    ExpectOutputs(test, Evaluate(CompileCase(test).graph, inputs), ExpectedOutputs(test, inputs));
  }
}

TEST(Attention, HeadsScalesAndAConstantMaskTakeNoKernel) {
  const AttentionForm form{
      .heads = 6, .queries = 300, .keys = 300, .group = 3, .mask = AttentionForm::Mask::kCausal};
  EXPECT_THAT(EmittersOf(form.ToCase()), ElementsAre("attention"));
}

TEST(Attention, HiddenTilesAreSkippedWhereThatPaysForCheckingTheOperands) {
  const auto skips = [](int length) {
    const AttentionForm form{.batch = 4,
                             .heads = 16,
                             .queries = length,
                             .keys = length,
                             .mask = AttentionForm::Mask::kCausal};
    const Plan plan = CompileCase(form.ToCase()).plan;
    return absl::StrContains(KernelsOf({plan.launches().back()})[0]->variant, "skipped");
  };
  EXPECT_FALSE(skips(256));
  EXPECT_TRUE(skips(4096));
}

TEST(Attention, WithoutKeysItGivesZeros) {
  const Case test = AttentionForm{.keys = 0}.ToCase();
  const std::vector<double> result =
      Evaluate(CompileCase(test).graph, InputsFor(test))[0].ToVector<double>();
  EXPECT_THAT(result, testing::AllOf(Not(testing::IsEmpty()), testing::Each(0)));
}

TEST(Attention, HeadsThatShareACacheReadItOnce) {
  const Plan plan =
      CompileCase(AttentionForm{.heads = 8, .queries = 1, .keys = 90000, .group = 4}.ToCase()).plan;
  const KernelCall& call = *KernelsOf(plan.launches()).at(0);
  EXPECT_EQ(call.extent, 2 * 8 / 4);
  EXPECT_THAT(call.variant, HasSubstr("parts"));
}

TEST(Attention, AShortCacheIsOneKernelWithoutTensorCores) {
  const Plan plan =
      CompileCase(AttentionForm{.heads = 8, .queries = 1, .keys = 2000}.ToCase()).plan;
  ASSERT_EQ(plan.launches().size(), 1);
  EXPECT_EQ(plan.launches()[0]->kernels(), 1);
  EXPECT_THAT(KernelsOf(plan.launches()).at(0)->variant, HasSubstr("no tensor cores"));
}

TEST(Attention, LargeHeadsAreFusedWhereThatSavesTimeOrMuchMemory) {
  const AttentionForm small{.batch = 1, .heads = 1, .queries = 1024, .keys = 1024, .depth = 512};
  EXPECT_THAT(WhyNoAttention(small.ToCase()), HasSubstr("faster unfused"));
  for (const AttentionForm& form : std::vector<AttentionForm>{
           {.heads = 1, .queries = 40000, .keys = 40000, .depth = 768},
           {.heads = 16,
            .queries = 4096,
            .keys = 4096,
            .depth = 512,
            .mask = AttentionForm::Mask::kCausal},
           {.heads = 16, .queries = 1, .keys = 4096, .depth = 576, .width = 512, .group = 16},
           {.queries = 4096, .keys = 4096, .depth = 64, .width = 512}})
    EXPECT_THAT(EmittersOf(form.ToCase()), Contains("attention")) << form.depth;
}

TEST(Attention, EveryLargeHeadHasATiling) {
  for (const int depth : {8, 256, 264, 520, 648, 768}) {
    for (const int width : {8, 264, 520, 768}) {
      const AttentionForm form{.queries = 300,
                               .keys = 300,
                               .depth = depth,
                               .width = width,
                               .mask = AttentionForm::Mask::kPadding,
                               .options = {.matmul_backend = MatMulBackend::kGenerated}};
      EXPECT_THAT(EmittersOf(form.ToCase()), Contains("attention")) << depth << " " << width;
    }
  }
}

TEST(Attention, LargeHeadsBeyondTheReachOfTmaSayWhatRunsThem) {
  Case test =
      AttentionForm{.batch = 64, .heads = 1, .queries = 1, .keys = 600000, .depth = 512}.ToCase();
  EXPECT_THAT([&] { CompileCase(test); }, testing::ThrowsMessage<Error>(testing::AllOf(
                                              HasSubstr("32 GiB"), HasSubstr("disable-emitter"))));
  test.options.switches.disabled_emitters = {"attention"};
  EXPECT_THAT(EmittersOf(test), Not(Contains("attention")));
}

TEST(Attention, NearMissesSayWhy) {
  const Case plain = AttentionForm().ToCase();
  EXPECT_THAT(WhyNoAttention(Edited(plain, "return %y", "return %y, %p")),
              HasSubstr("read elsewhere"));
  EXPECT_THAT(WhyNoAttention(AttentionForm{.depth = 776}.ToCase()), HasSubstr("768"));
  EXPECT_THAT(WhyNoAttention(AttentionForm{.dtype = "f32", .depth = 264}.ToCase()),
              HasSubstr("need 16 bits"));
  EXPECT_THAT(WhyNoAttention(AttentionForm{.options = {.strict = true}}.ToCase()),
              HasSubstr("the option strict"));
  EXPECT_THAT(
      WhyNoAttention(Edited(plain, "%l = reshape(%s)",
                            "%r = reducesum(%s) axes=[2] %c = sub(%s, %r) %l = reshape(%c)")),
      HasSubstr("more than its own score"));
  const Case down_columns = Edited(plain, "reducesum(%e) axes=[3]", "reducesum(%e) axes=[2]");
  EXPECT_THAT(EmittersOf(down_columns), Not(Contains("attention")));
}

TEST(JoinedMatMuls, RotatedQueriesAndKeysLeaveTheMatMulsKernel) {
  for (const int rows : {1, 200}) {
    for (const bool is_interleaved : {false, true}) {
      // The outputs are then copied out of the joined result.
      const Plan plan = CompileCase(RotaryMatMuls("f16", rows, 64, is_interleaved)).plan;
      EXPECT_THAT(Names(plan.launches()[0]->origins),
                  testing::IsSupersetOf({"qp", "kp", "vp", "q", "k"}));
    }
  }
}

TEST(PlacedConcats, LibrariesStoreIntoPlaceAlongTheOutermostAxisAlone) {
  const auto joined = [](int axis) {
    return Case{absl::Substitute(R"(graph(%a: f32[8,8], %b: f32[8,8]) {
      %p = matmul(%a, %b) %q = matmul(%b, %a) %y = concat(%p, %q) axis=$0 return %y })",
                                 axis)};
  };
  EXPECT_THAT(EmittersOf(joined(0)), ElementsAre("library", "library"));
  EXPECT_THAT(EmittersOf(joined(1)), ElementsAre("library", "library", "loop"));
}

TEST(PlacedConcats, OnlyWhatIsKeptMayShareItsBuffer) {
  const auto may_share = [](std::string_view body) {
    const Case test{
        absl::StrCat("graph(%x: f32[8,4], %row: f32[1,4], %at: bool[8,1]) {", body, "}")};
    return FindKeptInputs(CompileCase(test).plan)[0] == 0;
  };
  EXPECT_TRUE(may_share("%y = concat(%x, %row) axis=0 return %y"));
  EXPECT_FALSE(may_share("%y = concat(%row, %x) axis=0 return %y"));
  EXPECT_TRUE(may_share("%y = where(%at, %row, %x) return %y"));
  EXPECT_FALSE(
      may_share("%y = where(%at, %row, %x) %z = matmul(%x, %y) transpose_b return %y, %z"));
}

}  // namespace
}  // namespace opf
