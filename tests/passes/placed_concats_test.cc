// Which Concats along an inner axis need no kernel. The results are checked with all other kernels.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "harness/concat_cases.h"

namespace opf {
namespace {

struct Joining {
  int64_t concat_kernels = 0, parts_with_gaps = 0, launches = 0;
};

Joining JoiningOf(const Case& test) {
  const Plan plan = PlanFor(test, DescribeTarget("h100"));
  Joining joining{.launches = std::ssize(plan.launches())};
  for (const Launch* launch : plan.launches()) {
    if (absl::StrContains(launch->name(), "concat")) ++joining.concat_kernels;
    for (const int output : launch->outputs) {
      if (plan.buffers[output].spacing) ++joining.parts_with_gaps;
    }
  }
  return joining;
}

TEST(PlacedConcats, GemmsStoreSideBySide) {
  EXPECT_THAT(JoiningOf(JoinedLayers("f16", 9001, 256, 72)), testing::FieldsAre(0, 2, 3));
}

TEST(PlacedConcats, AnEpilogueDoesNotCopyAPartOfItsOwnWidth) {
  const Case test{R"(graph(%x: f16[90000,64]) { %a = tanh(%x) %w = constant() : f16[64,64]
      %p = matmul(%a, %w) %y = concat(%p, %a) axis=1 return %y })",
                  Data::kRandom,
                  {.matmul_backend = MatMulBackend::kGenerated}};
  EXPECT_THAT(JoiningOf(test), testing::FieldsAre(0, 2, 2));
}

TEST(PlacedConcats, TmaStoresWithThePitchOfTheWholeAndLoadsAResidualWithItsOwn) {
  const Plan plan = PlanFor(JoinedLayers("f16", 9001, 256, 80), DescribeTarget("h100"));
  std::set<std::pair<bool, int64_t>> seen;
  for (const Launch* launch : plan.launches()) {
    for (const KernelCall* call : KernelsOf({launch})) {
      for (const TensorMap& map : call->tensor_maps) {
        if (map.columns == 256) seen.emplace(map.argument >= std::ssize(launch->inputs), map.pitch);
      }
    }
  }
  EXPECT_THAT(seen, testing::ElementsAre(testing::Pair(false, 256), testing::Pair(true, 256 + 80)));
}

TEST(PlacedConcats, ConvolutionsStoreTheirChannelsThoughAPoolReadsThemToo) {
  EXPECT_THAT(JoiningOf(InceptionBlock("f16", 56, 64)), testing::FieldsAre(0, 2, 5));
}

TEST(PlacedConcats, AConvolutionNormalizesThePartsAsItGathersThem) {
  EXPECT_EQ(JoiningOf(DenseLayer(56, 96)).launches, 1);
}

TEST(PlacedConcats, RowsThatAreNoWholeVectorsAreCopied) {
  EXPECT_EQ(JoiningOf(JoinedLayers("f16", 9001, 252, 76)).parts_with_gaps, 0);
}

TEST(PlacedConcats, OnlyAPartWithAnotherReaderIsCopied) {
  Case test = JoinedLayers("f16", 9001, 256, 72);
  absl::StrReplaceAll({{"return %y, %c", "return %y, %c, %b"}}, &test.graph);
  EXPECT_THAT(JoiningOf(test), testing::FieldsAre(0, 2, 4));
}

}  // namespace
}  // namespace opf
