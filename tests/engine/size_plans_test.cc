// Which sizes are planned before a run asks for them.
#include "engine/size_plans.h"

#include <gmock/gmock.h>

#include "harness/onnx_text.h"
#include "support/error.h"
#include "support/parallel.h"

namespace opf {
namespace {

constexpr std::string_view kRows = "g (float[n,m] x) => (float[n,m] y) { y = Softmax(x) }";

Bindings Sized(int64_t n, int64_t m) { return {.shapes = {{"x", {n, m}}}}; }

SizePlans PlansOf(std::string_view graph, const Options& options = {},
                  SizePlans::Limits limits = {100}) {
  return {SourceModel::FromBytes(OnnxFromText(std::string(graph))), options, DescribeTarget("h100"),
          Sized(4, 8), limits};
}

Ints InputOf(const std::optional<Plan>& plan) {
  return plan ? plan->input_types.at(0).sizes() : Ints();
}

TEST(SizePlans, ANewSizeBringsItsNeighbours) {
  if (CountCores() < 2) GTEST_SKIP() << "it takes a second core";
  SizePlans plans = PlansOf(kRows);
  EXPECT_EQ(InputOf(plans.Find(Sized(4, 30))), (Ints{4, 30}));
  const int64_t planned = plans.size();
  EXPECT_GT(planned, 1);
  EXPECT_EQ(InputOf(plans.Find(Sized(4, 31))), (Ints{4, 31}));
  EXPECT_EQ(plans.size(), planned);
}

TEST(SizePlans, NothingIsGuessedWhereTwoSizesChange) {
  SizePlans plans = PlansOf(kRows);
  EXPECT_FALSE(plans.Find(Sized(5, 30)));
  EXPECT_EQ(plans.size(), 0);
  EXPECT_TRUE(plans.Find(Sized(6, 30)));
}

TEST(SizePlans, GuessesEndAtTheLimit) {
  SizePlans plans = PlansOf(kRows, {}, {3});
  for (const int m : {20, 40, 60, 80}) plans.Find(Sized(4, m));
  EXPECT_EQ(plans.size(), 3);
  EXPECT_FALSE(plans.Find(Sized(4, 100)));
  EXPECT_TRUE(plans.Find(Sized(4, 20)));
}

TEST(SizePlans, GuessesEndWhenTheirMemoryIsSpent) {
  SizePlans plans = PlansOf(kRows, {}, {.plans = 100, .bytes = 1});
  EXPECT_TRUE(plans.Find(Sized(4, 20)));
  EXPECT_FALSE(plans.Find(Sized(4, 40)));
}

TEST(SizePlans, ASizeThatTheModelCannotTakeIsLeftToTheCaller) {
  SizePlans plans = PlansOf(R"(g (float[n,m] x) => (float[k,8] y) <int64[2] s = {-1, 8}> {
    r = Reshape(x, s)
    y = Relu(r) })");
  EXPECT_TRUE(plans.Find(Sized(4, 10)));
  EXPECT_FALSE(plans.Find(Sized(4, 11)));
}

TEST(SizePlans, AModelWhoseShapesDependOnDataHasNone) {
  SizePlans plans = PlansOf("g (float[n,m] x) => (int64[2,k] y) { y = NonZero(x) }");
  EXPECT_FALSE(plans.Find(Sized(4, 30)));
  const int64_t tried = plans.size();
  EXPECT_FALSE(plans.Find(Sized(4, 60)));
  EXPECT_EQ(plans.size(), tried);
}

TEST(SizePlans, AFaultOfOursFailsARangeButNoGuess) {
  Options options;
  options.Set("dim", "n=4");
  options.Set("dim", "m=1:8:12");
  options.extra_passes = {{"faulty", [](Graph&, PassContext&) { throw InternalError("a fault"); }}};
  EXPECT_THROW(PlansOf(kRows, options).PlanRanges(), Error);
  EXPECT_FALSE(PlansOf(kRows, options).Find(Sized(4, 10)));
}

TEST(SizePlans, ARangeIsPlannedWhole) {
  Options options;
  options.Set("dim", "n=4");
  options.Set("dim", "m=1:8:12");
  SizePlans plans = PlansOf(kRows, options);
  EXPECT_FALSE(plans.PlanRanges().empty());
  EXPECT_EQ(plans.size(), 12);
  EXPECT_EQ(InputOf(plans.Find(Sized(4, 12))), (Ints{4, 12}));
}

}  // namespace
}  // namespace opf
