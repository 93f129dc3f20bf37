// What joins a matmul of a few rows. The kernels' results are checked with all others.
#include <gmock/gmock.h>

#include "engine/runners/staging_buffers.h"
#include "harness/attention_cases.h"
#include "harness/matvec_cases.h"
#include "harness/quantized_cases.h"

namespace opf {
namespace {

std::vector<EmitterKind> EmittersOf(const Plan& plan) {
  std::vector<EmitterKind> emitters;
  for (const Launch* launch : plan.launches()) emitters.push_back(launch->emitter);
  return emitters;
}

std::set<std::string> PreparingSources(const Plan& plan) {
  std::set<std::string> sources;
  for (const Launch& launch : plan.preparation)
    sources.insert(std::get<KernelCall>(launch.candidates.front()).source);
  return sources;
}

TEST(MatVecs, TakeANormAGateAndAResidual) {
  for (const int rows : {1, 2}) {
    EXPECT_THAT(EmittersOf(PlanFor(GatedLayer("f16", rows, 576, 1536), DescribeTarget("h100"))),
                testing::ElementsAre(EmitterKind::kMatVec, EmitterKind::kMatVec));
  }
}

TEST(MatVecs, StoreTheRowThatAConcatAppends) {
  const Plan plan = PlanFor(AppendingLayer(), DescribeTarget("h100"));
  const auto computes = [](const Launch* launch) { return !launch->is_copy; };
  EXPECT_EQ(std::ranges::count_if(plan.launches(), computes), 1);
}

TEST(MatVecs, LeaveManyRowsToTensorCores) {
  EXPECT_THAT(EmittersOf(PlanFor(GatedLayer("f16", 5, 576, 1536), DescribeTarget("h100"))),
              testing::Not(testing::Contains(EmitterKind::kMatVec)));
}

TEST(MatVecs, ShareTheirWeightsWithGemms) {
  Case prompt = GatedLayer("f16", 200, 576, 1536);
  prompt.options.takes_sizes = true;
  EXPECT_EQ(PreparingSources(PlanFor(GatedLayer("f16", 1, 576, 1536), DescribeTarget("h100"))),
            PreparingSources(PlanFor(prompt, DescribeTarget("h100"))));
}

TEST(MatVecs, ShareTheirPackedWeightsWithGemmsOfAnySize) {
  const auto sources = [](int rows) {
    return PreparingSources(PlanFor(PackedLayer("f16", rows, 1024, 2048), DescribeTarget("h100")));
  };
  EXPECT_EQ(sources(1), sources(16));
  EXPECT_EQ(sources(1), sources(8192));
}

TEST(MatVecs, ComputeEachDotProductOfARotaryEmbeddingOnce) {
  const Plan plan = PlanFor(RotaryMatMuls("f16", 1, 64, false), DescribeTarget("h100"));
  ASSERT_EQ(plan.launches()[0]->emitter, EmitterKind::kMatVec);
  // Four rotated heads in pairs, and one that is not. A block has 16 groups.
  EXPECT_EQ(KernelsOf(plan.launches())[0]->blocks, (4 * 32 + 64) / 16);
}

TEST(MatVecs, StoreATokenIntoItsCachesInPlace) {
  for (const int rows : {1, 3}) {
    const Plan plan = PlanFor(CachedLayer("f16", rows, 576, 513), DescribeTarget("h100"));
    EXPECT_THAT(EmittersOf(plan), testing::Contains(EmitterKind::kMatVec).Times(1));
    EXPECT_THAT(FindKeptInputs(plan), testing::ElementsAre(std::nullopt, 1, 2));
    const auto is_matvec = [](const Launch* launch) {
      return launch->emitter == EmitterKind::kMatVec;
    };
    const std::vector<const Launch*> launches = plan.launches();
    EXPECT_EQ((*std::ranges::find_if(launches, is_matvec))->outputs.size(), 3);
  }
}

TEST(MatVecs, ServeCachesOfAnyCapacityWithOneKernel) {
  const auto source = [](int length) {
    const Plan plan = PlanFor(CachedLayer("f16", 1, 576, length), DescribeTarget("h100"));
    std::string sources;
    for (const Launch* launch : plan.launches()) {
      if (launch->emitter == EmitterKind::kMatVec) sources += KernelsOf({launch})[0]->source;
    }
    return sources;
  };
  EXPECT_THAT(source(129), testing::AllOf(testing::HasSubstr("Store(out2"), source(2049)));
}

}  // namespace
}  // namespace opf
