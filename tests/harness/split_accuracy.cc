#include "harness/split_accuracy.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "absl/strings/substitute.h"
#include "ir/eval/evaluator.h"

namespace opf {
namespace {

// An element, from a normal number, its row, and its place along K as a number and as a share.
using Shaper = double (*)(double normal, int64_t row, int64_t k, double share);

struct HardData {
  std::string name;
  Shaper a, b;
  bool takes_halves = false;  // Ordinary data must not fall back to plain fp32.
  bool is_exact = false;
};

double AsIs(double x, int64_t, int64_t, double) { return x; }
double Positive(double x, int64_t, int64_t, double) { return std::abs(x); }
double Rising(double x, int64_t, int64_t, double share) { return x * std::pow(1e12, share - 0.5); }
double Falling(double x, int64_t, int64_t, double share) { return x * std::pow(1e12, 0.5 - share); }
double Huge(double x, int64_t, int64_t, double) { return x * 1e30; }
double Tiny(double x, int64_t, int64_t, double) { return x * 1e-30; }
double Identity(double, int64_t row, int64_t k, double) { return row == k ? 1 : 0; }
double Blocks(double x, int64_t row, int64_t k, double) { return row % 4 == k / 4 % 4 ? x : 0; }
double Uneven(double x, int64_t, int64_t k, double) { return k / 4 % 4 == 0 ? x * 1e9 : x; }
double ZeroRows(double x, int64_t row, int64_t, double) { return row % 3 == 0 ? 0 : x; }
double ScaledRows(double x, int64_t row, int64_t, double) { return x * std::pow(1e4, row % 7 - 3); }
double Gelu(double x, int64_t, int64_t, double) { return x * std::erfc(1.5 - x); }
double NotFinite(double x, int64_t row, int64_t k, double) {
  return k != row || row > 2 ? x : row == 0 ? std::nan("") : HUGE_VAL * x;
}

double NearlySubnormal(double x, int64_t, int64_t, double) { return x * 1e-37; }
double Subnormal(double x, int64_t, int64_t, double) { return x * 1e-41; }
double Large(double x, int64_t, int64_t, double) { return x * 1e4; }
double Small(double x, int64_t, int64_t, double) { return x * 1e-3; }
double SomeSubnormal(double x, int64_t, int64_t k, double) { return k % 2 == 0 ? x * 1e-40 : x; }
double OddColumnsZero(double x, int64_t, int64_t k, double) { return k % 2 == 0 ? x * 1e5 : 0; }
double SomeLowest(double x, int64_t row, int64_t k, double) {
  return k == row ? std::numeric_limits<float>::lowest() : x;
}
double WideIntegers(double x, int64_t, int64_t, double) {
  return 0x1p23 + std::floor(std::fmod(std::abs(x) * 1e9, 0x1p23));
}
double Shift(double, int64_t row, int64_t k, double) { return k == (row + 1) % 12 ? 1 : 0; }

std::vector<HardData> AllHardData() {
  return {{"normal", AsIs, AsIs, true},
          {"positive", Positive, Positive, true},
          {"zero rows", ZeroRows, ZeroRows, true},
          {"scaled rows", ScaledRows, ScaledRows, true},
          {"activations", Gelu, AsIs, true},
          {"tiny weights", AsIs, Tiny, true},
          {"scaled columns", Rising, AsIs},
          {"scaled columns and their inverse", Rising, Falling},
          {"identity weights", Rising, Identity},
          {"one-hot rows", Identity, Rising},
          {"block weights", Uneven, Blocks},
          {"huge by tiny", Huge, Tiny},
          {"tiny by huge", Tiny, Huge},
          {"nearly subnormal weights", Large, NearlySubnormal},
          {"nearly subnormal inputs", NearlySubnormal, Large},
          {"subnormal weights", Huge, Subnormal},
          {"subnormal inputs", Subnormal, Large},
          {"only subnormal weights count", OddColumnsZero, SomeSubnormal},
          {"only subnormal inputs count", SomeSubnormal, OddColumnsZero},
          {"the lowest number", SomeLowest, Small},
          {.name = "weights that only select", .a = WideIntegers, .b = Shift, .is_exact = true},
          {"inputs that are not finite", NotFinite, AsIs},
          {"weights that are not finite", ZeroRows, NotFinite}};
}

Tensor Shaped(Shaper shape, int64_t rows, int64_t depth) {
  std::mt19937 random(rows);
  std::normal_distribution<double> normal;
  std::vector<double> values(rows * depth);
  for (int64_t i = 0; i < rows * depth; ++i) {
    const int64_t k = i % depth;
    values[i] =
        shape(normal(random), i / depth, k, static_cast<double>(k) / static_cast<double>(depth));
  }
  return Tensor::Of(DType::kF32, {rows, depth}, values);
}

std::vector<double> ExactMatMul(std::vector<Tensor> operands, bool of_magnitudes) {
  for (Tensor& operand : operands) {
    operand = operand.As(DType::kF64);
    if (of_magnitudes) operand = EvaluatePrimitive(Op::kAbs, {}, {operand}, operand.type());
  }
  const Type type{DType::kF64, {operands[0].sizes()[0], operands[1].sizes()[0]}};
  return EvaluatePrimitive(Op::kMatMul, attr::MatMul{.transpose_b = true}, operands, type)
      .ToVector<double>();
}

void ExpectEachElement(const Tensor& result, const std::vector<Tensor>& operands, bool is_exact) {
  const double allowed = is_exact ? 0 : 16 * 0x1p-23;
  const std::vector<double> exact = ExactMatMul(operands, false);
  const std::vector<double> magnitudes = ExactMatMul(operands, true);
  for (int64_t i = 0; i < result.elements(); ++i) {
    const auto actual = result.At<double>(i);
    if (std::isfinite(exact[i])) {
      ASSERT_NEAR(actual, exact[i], allowed * magnitudes[i]) << "element " << i;
    } else {
      ASSERT_TRUE(actual == exact[i] || (std::isnan(actual) && std::isnan(exact[i]))) << i;
    }
  }
}

// The share by which the results are too large, in the sense of least squares.
double Bias(const Tensor& result, const std::vector<Tensor>& operands) {
  const std::vector<double> exact = ExactMatMul(operands, false);
  double along = 0;
  double squares = 0;
  for (int64_t i = 0; i < result.elements(); ++i) {
    along += (result.At<double>(i) - exact[i]) * exact[i];
    squares += exact[i] * exact[i];
  }
  return along / squares;
}

}  // namespace

void CheckSplitBias(Machine& machine, Fp32Parts parts, double allowed) {
  const Case test{.graph =
                      "graph(%a: f32[2048,256], %b: f32[512,256]) {"
                      "%y = matmul(%a, %b) transpose_b return %y }",
                  .options = {.matmul_backend = MatMulBackend::kGenerated, .fp32_parts = parts}};
  const Plan plan = PlanFor(test, machine.description());
  machine.Load(AllLaunches(plan));
  const std::vector<Tensor> operands = {Shaped(AsIs, 2048, 256), Shaped(AsIs, 512, 256)};
  EXPECT_NEAR(Bias(RunPlan(plan, operands, machine, {})[0], operands), 0, allowed);

  const Shaper whole = [](double x, int64_t, int64_t, double) { return std::round(x * 20); };
  const std::vector<Tensor> integers = {Shaped(whole, 2048, 256), Shaped(whole, 512, 256)};
  EXPECT_EQ(RunPlan(plan, integers, machine, {})[0].ToVector<double>(),
            ExactMatMul(integers, false));
}

void CheckSplitConvAccuracy(Machine& machine, bool mma_sync, int64_t m, int64_t n,
                            const Ints& channels) {
  std::list<Plan> plans;
  for (const int64_t in : channels) {
    // Windows that do not overlap make it the same product.
    const Case test{.graph = absl::Substitute(R"(graph(%a: f32[$0,$2], %b: f32[$1,$2]) {
      %rows = reshape(%a) : f32[$0,$3,4] %columns = transpose(%rows) order=[1,0,2]
      %x = reshape(%columns) : f32[1,$3,$4] %w = reshape(%b) : f32[$1,$3,4]
      %c = conv(%x, %w) pads=[0] strides=[4] dilations=[1] : f32[1,$1,$0]
      %flat = reshape(%c) : f32[$1,$0] %y = transpose(%flat) order=[1,0] return %y })",
                                              m, n, 4 * in, in, 4 * m),
                    .options = {.matmul_backend = MatMulBackend::kGenerated, .mma_sync = mma_sync}};
    const Plan& plan = plans.emplace_back(PlanFor(test, machine.description()));
    machine.Load(AllLaunches(plan));
    ASSERT_TRUE(std::ranges::any_of(KernelsOf(plan.launches()), &KernelCall::splits_fp32));
    for (const HardData& data : AllHardData()) {
      SCOPED_TRACE(absl::StrCat(data.name, " at K = ", 4 * in));
      const std::vector<Tensor> operands = {Shaped(data.a, m, 4 * in), Shaped(data.b, n, 4 * in)};
      ExpectEachElement(RunPlan(plan, operands, machine, {})[0], operands, data.is_exact);
    }
  }
}

void CheckSplitAccuracy(Machine& machine, bool mma_sync, Fp32Parts parts, int64_t m, int64_t n,
                        const Ints& depths) {
  std::list<Plan> plans;  // A machine knows launches by their addresses.
  for (const int64_t k : depths) {
    const Case test{.graph = absl::Substitute("graph(%a: f32[$0,$2], %b: f32[$1,$2]) {"
                                              "%y = matmul(%a, %b) transpose_b return %y }",
                                              m, n, k),
                    .options = {.matmul_backend = MatMulBackend::kGenerated,
                                .mma_sync = mma_sync,
                                .fp32_parts = parts}};
    const Plan& plan = plans.emplace_back(PlanFor(test, machine.description()));
    machine.Load(AllLaunches(plan));
    const std::vector<const Launch*> launches = plan.launches();
    const auto product = std::ranges::find(launches, EmitterKind::kGemm, &Launch::emitter);
    ASSERT_NE(product, launches.end());
    for (const HardData& data : AllHardData()) {
      SCOPED_TRACE(absl::StrCat(data.name, " at K = ", k));
      const std::vector<Tensor> operands = {Shaped(data.a, m, k), Shaped(data.b, n, k)};
      const std::vector<Tensor> results =
          RunPlan(plan, operands, machine, {(*product)->inputs.end()[-2]});
      ExpectEachElement(results[0], operands, data.is_exact);
      const auto is_nan = [](double unit) { return std::isnan(unit); };
      // A short row may be all but one-hot.
      if (parts == Fp32Parts::kHalves && data.takes_halves && k >= 64) {
        EXPECT_TRUE(std::ranges::none_of(results[1].ToVector<double>(), is_nan));
      }
    }
  }
}

}  // namespace opf
