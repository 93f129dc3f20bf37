// Options, each clause of the precision rule, and `compare` as a whole.
#include <cmath>

#include "diagnostics/compare/compare.h"
#include "harness/expect_error.h"
#include "harness/onnx_text.h"
#include "passes/rewrite/pattern.h"
#include "passes/rewrite/rewriter.h"

namespace opf {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST(OptionParsing, TakesTheCommandLinesValues) {
  Options options;
  options.Set("device", "cuda:3");
  options.Set("precision", "TF32");
  options.Set("products", "library");
  options.Set("strict", "true");
  options.Set("shape", "a=b=1x3x224");
  options.Set("shape", "scalar=");
  EXPECT_EQ(options.device, Options::Device::kCuda);
  EXPECT_EQ(options.ordinal, 3);
  EXPECT_EQ(options.passes.precision, Precision::kTf32);
  EXPECT_EQ(options.passes.matmul_backend, MatMulBackend::kLibrary);
  EXPECT_TRUE(options.passes.strict);
  EXPECT_THAT(options.pinned.shapes.at("a=b"), ElementsAre(1, 3, 224));
  EXPECT_THAT(options.pinned.shapes.at("scalar"), ElementsAre());
}

TEST(OptionParsing, TheLastSettingOfADimensionWins) {
  Options options;
  options.Set("dim", "seq=8");
  EXPECT_EQ(options.pinned.dims.at("seq"), 8);
  options.Set("dim", "seq=1:128:512");
  EXPECT_TRUE(options.pinned.dims.empty());
  EXPECT_EQ(options.ranges.at("seq").typical, 128);
}

TEST(OptionParsing, MistakesNameTheOptionAndWhatItTakes) {
  Options options;
  EXPECT_ERROR(options.Set("precision", "fp8"), "precision 'fp8': expected one of fp32, tf32");
  EXPECT_ERROR(options.Set("device", "cuda:-1"), "not a whole number");
  EXPECT_ERROR(options.Set("dim", "seq"), "expected NAME=SIZE");
  EXPECT_ERROR(options.Set("dim", "seq=9:2:4"), "LEAST:TYPICAL:MOST");
  EXPECT_ERROR(options.Set("dim", "seq=99999999999999999999"), "not a whole number");
  EXPECT_ERROR(options.Set("shape", "x=1,,3"), "not a whole number");
  EXPECT_ERROR(options.Set("target", "abacus"), "choose one of");
  EXPECT_ERROR(options.Set("tune", "maybe"), "true or false");
  EXPECT_ERROR(options.Set("colour", "red"), "no such option");
}

// All three results start as ones.
class PrecisionRule : public testing::Test {
 protected:
  using Values = std::vector<double>;
  static constexpr int64_t kCount = 10000;
  static constexpr double kFloor = 2e-6;

  static Values All(double value) { return Values(kCount, value); }
  static Tensor Of(DType dtype, const Values& values) {
    return Tensor::Of(dtype, {kCount}, values);
  }

  Judgement Judged(const Sensitivity& sensitivity = {}) const {
    return Judge({Of(DType::kF64, reference), Of(dtype, unfused), Of(dtype, fused)},
                 Tolerance(dtype, Precision::kModel), sensitivity);
  }

  Verdict WithFirst(double in_reference, double in_unfused, double in_fused) {
    std::tie(reference[0], unfused[0], fused[0]) = std::tuple(in_reference, in_unfused, in_fused);
    return Judged().verdict;
  }

  Verdict WithErrors(double of_unfused, double of_fused) {
    unfused = All(1 + of_unfused);
    fused = All(1 + of_fused);
    return Judged().verdict;
  }

  DType dtype = DType::kF32;
  Values reference = All(1), unfused = All(1), fused = All(1);
};

using enum Verdict;

TEST_F(PrecisionRule, TolerancesFollowTheTypeAndThePrecision) {
  EXPECT_EQ(Tolerance(DType::kF32, Precision::kModel), 2e-6);
  EXPECT_EQ(Tolerance(DType::kF32, Precision::kTf32), 5e-4);
  EXPECT_EQ(Tolerance(DType::kF32, Precision::kFp16), 1e-3);
  EXPECT_EQ(Tolerance(DType::kF16, Precision::kModel), 1e-3);
  EXPECT_EQ(Tolerance(DType::kBF16, Precision::kModel), 8e-3);
}

TEST_F(PrecisionRule, TheErrorIsWithinToleranceOrAtMostTwiceTheUnfused) {
  EXPECT_EQ(WithErrors(0, 0.9 * kFloor), kPassed);
  EXPECT_EQ(WithErrors(0, 1.1 * kFloor), kMismatch);
  EXPECT_EQ(WithErrors(1e-4, 1.9e-4), kPassed);
  EXPECT_EQ(WithErrors(1e-4, 2.1e-4), kMismatch);
  EXPECT_NEAR(Judged().fused.error, 2.1e-4, 1e-7);
}

TEST_F(PrecisionRule, TheErrorIsAbsoluteWhereTheReferenceIsZero) {
  reference = unfused = fused = All(0);
  EXPECT_EQ(WithFirst(0, 0, 0.9 * kFloor), kPassed);
  EXPECT_EQ(WithFirst(0, 0, 1.1 * kFloor), kMismatch);
}

TEST_F(PrecisionRule, OneBadElementCannotHideInTheNorm) {
  EXPECT_EQ(WithFirst(1, 1, 1 + 9 * kFloor), kPassed);
  EXPECT_EQ(WithFirst(1, 1, 1 + 11 * kFloor), kMismatch);
  EXPECT_THAT(Judged().reason, HasSubstr("one element"));
  EXPECT_EQ(WithFirst(1, 1 + 2e-5, 1 + 7e-5), kPassed);
  EXPECT_EQ(WithFirst(1, 1 + 2e-5, 1 + 9e-5), kMismatch);
}

TEST_F(PrecisionRule, NonFiniteValuesAgreeInKindAndSign) {
  EXPECT_EQ(WithFirst(NAN, NAN, NAN), kPassed);
  EXPECT_EQ(WithFirst(INFINITY, INFINITY, INFINITY), kPassed);
  EXPECT_EQ(Judged().not_finite, 1);
  EXPECT_EQ(WithFirst(1, 1, NAN), kMismatch);
  EXPECT_EQ(WithFirst(NAN, NAN, 0), kMismatch);
  EXPECT_EQ(WithFirst(INFINITY, INFINITY, -INFINITY), kMismatch);
  EXPECT_EQ(WithFirst(INFINITY, INFINITY, NAN), kMismatch);
}

TEST_F(PrecisionRule, AnOverflowMayFollowTheUnfusedResultOrTheRoundedReference) {
  EXPECT_EQ(WithFirst(1, INFINITY, INFINITY), kPassed);
  EXPECT_EQ(WithFirst(1, INFINITY, 1), kPassed);
  EXPECT_EQ(WithFirst(1e300, NAN, INFINITY), kPassed);
}

TEST_F(PrecisionRule, ABadBaselineIsInconclusive) {
  EXPECT_EQ(WithErrors(99 * kFloor, 0), kPassed);
  EXPECT_EQ(WithErrors(101 * kFloor, 0), kInconclusive);
  EXPECT_EQ(WithErrors(INFINITY, INFINITY), kInconclusive);
}

TEST_F(PrecisionRule, IntegersAreExact) {
  dtype = DType::kI32;
  EXPECT_EQ(WithFirst(1e9, 1e9, 1e9), kPassed);
  EXPECT_EQ(WithFirst(1e9, 1e9, 1e9 + 1), kMismatch);
}

TEST_F(PrecisionRule, AnElementAtADiscontinuityIsCountedAndNotFailed) {
  ASSERT_EQ(WithFirst(1, 1, 2), kMismatch);
  const Sensitivity jumps_at_first{4 * kFloor, {Of(DType::kF64, fused)}};
  EXPECT_EQ(Judged(jumps_at_first).verdict, kPassed);
  EXPECT_EQ(Judged(jumps_at_first).near_discontinuity, 1);
  fused[1] = 2;
  EXPECT_EQ(Judged(jumps_at_first).verdict, kMismatch);
}

// relu(x) / c = relu(x / c), which is false for a negative c.
Replacement DivideBeforeRelu(Rewriter& r) {
  using namespace pattern;
  Value* x = nullptr;
  Value* divisor = nullptr;
  if (!Is(Op::kDiv, Is(Op::kRelu, Any(x)), Any(divisor))(r.root())) return {};
  return Apply(Op::kRelu, r.Wrap(x) / r.Wrap(divisor));
}

Replacement Nudge(Rewriter& r) {
  return r.operand(0) * (1.0001 / r.operand(1)->constant()->At<double>(0));
}

Comparison CompareWith(const std::vector<Rule>& rules) {
  const auto model = SourceModel::FromBytes(OnnxFromText(R"(
    g (float[16,32] x, float[32,24] w) => (float[16,24] y) <float c = {-3}> {
      product = MatMul(x, w)
      positive = Relu(product)
      y = Div(positive, c)
    })"));
  return Compare(*model,
                 {.device = Options::Device::kCpu,
                  .passes = {.matmul_backend = MatMulBackend::kLibrary},
                  .extra_passes = {RewritePass("extra", rules)}},
                 {});
}

TEST(Comparing, PassesTheRealRewritesAndGivesNoGpuTimeOnTheCpu) {
  const Comparison comparison = CompareWith({});
  EXPECT_EQ(comparison.verdict, kPassed);
  EXPECT_EQ(comparison.unfused.kernels, 3);
  EXPECT_EQ(comparison.fused.kernels, 2);
  EXPECT_LT(comparison.fused.bytes, comparison.unfused.bytes);
  EXPECT_GT(comparison.fused.error, 0);
  EXPECT_EQ(comparison.fused.time_us, std::nullopt);
}

TEST(Comparing, FailsAWrongRewrite) {
  const Comparison comparison = CompareWith({{"divide-before-relu", {Op::kDiv}, DivideBeforeRelu}});
  EXPECT_EQ(comparison.verdict, kMismatch);
  EXPECT_GT(comparison.fused.error, 0.5);
  EXPECT_LT(comparison.unfused.error, 2e-6);
}

TEST(Comparing, FailsARewriteThatIsOnlySlightlyWrong) {
  EXPECT_EQ(CompareWith({{"nudge", {Op::kDiv}, Nudge}}).verdict, kMismatch);
}

}  // namespace
}  // namespace opf
