// A kernel records the conditions under which it is right, and is shared by all that meet them.
#include <gmock/gmock.h>

#include "absl/strings/substitute.h"
#include "harness/kernel_cases.h"

namespace opf {
namespace {

using absl::Substitute;
using testing::HasSubstr;

KernelCall OnlyKernel(const Case& test) {
  const Plan plan = PlanFor(test, DescribeTarget("h100"));
  EXPECT_EQ(plan.launches().size(), 1);
  return *KernelsOf(plan.launches()).at(0);
}

KernelCall BiasKernel(int64_t rows) {
  return OnlyKernel(
      {Substitute("graph(%x: f32[$0,64], %b: f32[64]) { %y = add(%x, %b) return %y }", rows)});
}

int64_t GuardValue(const KernelCall& call, Guard::Kind kind, int64_t if_none) {
  for (const Guard& guard : call.guards) {
    if (guard.kind == kind && guard.argument == 0) if_none = std::min(if_none, guard.value);
  }
  return if_none;
}

int64_t MostExtent(const KernelCall& call) {
  return GuardValue(call, Guard::Kind::kExtentAtMost, INT64_MAX);
}

TEST(Guards, OtherExtentsShareTheKernel) {
  const KernelCall small = BiasKernel(100);
  const KernelCall large = BiasKernel(777);
  EXPECT_EQ(small.source, large.source);
  EXPECT_LT(small.blocks, large.blocks);
  EXPECT_GE(MostExtent(small), large.extent);
  EXPECT_EQ(OnlyKernel(Softmax("f32[10,768]", 1)).source,
            OnlyKernel(Softmax("f32[33,768]", 1)).source);
}

TEST(Guards, MatMulsThatAreCutAlongKShareKernelsOverTheirRows) {
  std::set<std::string> sources;
  for (int rows = 97; rows <= 127; ++rows) {
    const Plan plan = PlanFor({Substitute("graph(%x: f16[$0,3072], %w: f16[768,3072]) { "
                                          "%y = matmul(%x, %w) transpose_b return %y }",
                                          rows),
                               Data::kRandom,
                               {.matmul_backend = MatMulBackend::kGenerated, .takes_sizes = true}},
                              DescribeTarget("h100"));
    ASSERT_THAT(KernelsOf(plan.launches()).at(0)->variant, testing::HasSubstr("split-K"));
    sources.insert(KernelsOf(plan.launches()).at(0)->source);
  }
  EXPECT_LE(sources.size(), 4);
}

TEST(Pools, ThreadsLieAlongTheImagesRows) {
  const std::string pool = R"(graph(%x: f32[8,64,12,60,60]) {
      %w = window(%x) axes=[2,3,4] steps=[2,2,2] dilations=[1,1,1] : f32[8,64,6,30,30,2,2,2]
      %y = reducesum(%w) axes=[5,6,7] return %y })";
  EXPECT_THAT(OnlyKernel({pool}).name, testing::StartsWith("loop"));
}

TEST(Guards, InnerSizesThatAreArgumentsShareTheKernel) {
  const auto kernel = [](int inner, bool takes_sizes) {
    return OnlyKernel(
        {Substitute("graph(%x: f32[50,$0,64], %b: f32[$0,1]) { %y = add(%x, %b) return %y }",
                    inner),
         Data::kRandom,
         {.takes_sizes = takes_sizes}});
  };
  EXPECT_EQ(kernel(23, true).source, kernel(71, true).source);
  EXPECT_NE(kernel(23, true).sizes, kernel(71, true).sizes);
  EXPECT_NE(kernel(23, false).source, kernel(71, false).source);
  EXPECT_THAT(kernel(23, false).sizes, testing::IsEmpty());
}

TEST(Guards, NarrowIndicesStopShortOfOverflow) {
  const KernelCall narrow = BiasKernel(int64_t{1} << 20);
  EXPECT_THAT(narrow.source, HasSubstr("using Index = i32"));
  EXPECT_LT(MostExtent(narrow), int64_t{1} << 31);
  EXPECT_LT(MostExtent(OnlyKernel(Softmax("f32[10,768]", 1))) * 768, int64_t{1} << 31);
  EXPECT_THAT(BiasKernel(int64_t{1} << 25).source, HasSubstr("using Index = i64"));
}

TEST(Guards, ASmallViewOfAHugeInputHasWideIndices) {
  const KernelCall call = OnlyKernel({R"(graph(%x: u8[65536,65536]) {
    %y = slice(%x) starts=[0,0] steps=[1,1] : u8[65536,2] return %y })"});
  EXPECT_THAT(call.source, HasSubstr("using Index = i64"));
}

TEST(Guards, AlignmentFollowsTheWidestLoad) {
  const auto alignment = [](int offset) {
    const KernelCall call = OnlyKernel({Substitute(
        "graph(%x: f32[9000]) { %y = slice(%x) starts=[$0] steps=[1] : f32[8192] return %y }",
        offset)});
    return GuardValue(call, Guard::Kind::kAligned, INT64_MAX);
  };
  EXPECT_EQ(alignment(4), 16);
  EXPECT_EQ(alignment(2), 8);
}

}  // namespace
}  // namespace opf
