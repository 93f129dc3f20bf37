// Sums and extremes that move through other operations, on a device so slow that every move pays.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "frontend/import/importer.h"
#include "harness/onnx_text.h"
#include "ir/eval/evaluator.h"
#include "passes/rewrite/lower.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

class LinearCase {
 public:
  explicit LinearCase(int seed) : random_(seed) {}

  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  Ints Several(int64_t count, int64_t low, int64_t high) {
    Ints numbers(count);
    for (int64_t& number : numbers) number = Between(low, high);
    return numbers;
  }

  // Returns whether `rule` was applied. Inputs after the first are constants.
  bool Check(const std::string& text, std::string_view rule) {
    const auto model = SourceModel::FromBytes(OnnxFromText(text));
    Bindings bindings;
    std::vector<Tensor> inputs;
    for (const Port& port : model->inputs()) {
      std::vector<double> numbers(port.type.elements());
      for (double& number : numbers) number = static_cast<double>(Between(-8, 8)) / 4;
      inputs.push_back(Tensor::Of(port.type.dtype, port.type.sizes(), numbers));
      if (inputs.size() > 1) bindings.values[port.name] = inputs.back();
    }
    const Graph before = Import(*model, bindings).graph;
    Graph after = before.Copy();
    PassContext context{{.device = DescribeTarget("h100")}};
    context.options.device.clock_mhz = 1e-9;
    RunPasses({LowerPass(), SimplifyPass()}, after, context);
    const auto expect_same = [&] {
      EXPECT_THAT(Evaluate(after, inputs)[0].ToVector<double>(),
                  testing::Pointwise(testing::NanSensitiveDoubleNear(1e-9),
                                     Evaluate(before, inputs)[0].ToVector<double>()))
          << text;
    };
    expect_same();
    // An infinity must give the same infinities and NaNs.
    std::vector<double> numbers = inputs[0].ToVector<double>();
    numbers[Between(0, std::ssize(numbers) - 1)] = HUGE_VAL;
    inputs[0] = Tensor::Of(inputs[0].dtype(), inputs[0].sizes(), numbers);
    expect_same();
    return std::ranges::any_of(context.remarks, [&](const Remark& remark) {
      return remark.rule == rule && remark.kind == Remark::Kind::kRewritten;
    });
  }

 private:
  std::mt19937 random_;
};

std::string Listed(const Ints& numbers) { return absl::StrJoin(numbers, ","); }

std::string RandomSum(LinearCase& test, int64_t rank, bool in_windows) {
  if (in_windows) {
    const Ints window = test.Several(rank - 2, 2, 3);
    return absl::Substitute("y = AveragePool<kernel_shape=[$0], strides=[$1]>(b)", Listed(window),
                            Listed(test.Between(0, 3) > 0 ? window : test.Several(rank - 2, 1, 4)));
  }
  Ints axes = Range(0, rank);
  const int64_t always = test.Between(0, rank - 1);
  std::erase_if(axes, [&](int64_t axis) { return axis != always && test.Between(0, 1) == 0; });
  return absl::Substitute("axes = Constant<value_ints=[$0]>() y = Reduce$1<keepdims=$2>(b, axes)",
                          Listed(axes), test.Between(0, 1) == 0 ? "Sum" : "Mean",
                          test.Between(0, 1));
}

TEST(SumThroughLayer, CountsTheBordersAndStridesOfConvolutions) {
  constexpr int kCases = 400;
  int moved = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    LinearCase test(seed);
    const int64_t axes = test.Between(1, 2);
    const bool transposed = test.Between(0, 1) == 1;
    const int64_t groups = test.Between(1, 2);
    const std::string text = absl::Substitute(
        R"(g (double[2,4,$0] x, double[4,$1,$2] w, double[4] bias, double s) => (double[] y) {
          a = $3<group=$4, strides=[$5], dilations=[$6], pads=[$7]>(x, w, bias) b = Mul(a, s) $8 })",
        Listed(test.Several(axes, 13, 17)), 4 / groups, Listed(test.Several(axes, 1, 4)),
        transposed ? "ConvTranspose" : "Conv", groups, Listed(test.Several(axes, 1, 3)),
        Listed(test.Several(axes, 1, 2)), Listed(test.Several(2 * axes, 0, 2)),
        RandomSum(test, axes + 2, test.Between(0, 2) == 0));
    moved += test.Check(text, "sum-through-product") ? 1 : 0;
  }
  EXPECT_GT(moved, kCases / 3);
}

TEST(SumThroughLayer, PassesScalesAndBiasesOfAnyShape) {
  constexpr int kCases = 200;
  const std::vector<std::string> shapes = {"", "[6]", "[7,1]", "[3,1,1]", "[3,7,6]"};
  int moved = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    LinearCase test(seed);
    const std::string text = absl::Substitute(
        R"(g (double[3,7,5] x, double[$0] w, double$1 s, double$2 t) => (double[] y) {
          p = MatMul(x, w) a = Mul(s, p) b = Sub($3) $4 })",
        test.Between(0, 1) == 0 ? "5,6" : "3,5,6", shapes[test.Between(0, 4)],
        shapes[test.Between(0, 4)], test.Between(0, 1) == 0 ? "a, t" : "t, a",
        RandomSum(test, 3, test.Between(0, 3) == 0));
    moved += test.Check(text, "sum-through-product") ? 1 : 0;
  }
  EXPECT_GT(moved, kCases / 3);
}

TEST(SumThroughLayer, StopsAtWhatIsNotLinear) {
  for (const char* step : {"Relu(p)", "Mul(p, p)", "Div(s, p)", "Max(p, s)"}) {
    EXPECT_FALSE(LinearCase(0).Check(
        absl::Substitute(R"(g (double[7,5] x, double[5,6] w, double s) => (double[] y) {
          p = MatMul(x, w) b = $0 y = ReduceSum(b) })",
                         step),
        "sum-through-product"))
        << step;
  }
}

// A GroupNorm as exporters write it, with `between` in front of a mean over `axes`.
std::string PooledNorm(std::string_view between, const Ints& axes) {
  return absl::Substitute(
      R"(g (double[2,6,4,5] x, double[6,1,1] g, double[6,1,1] h, double[5] row) => (double[] y)
        <int64[3] groups = {2,3,-1}, int64[4] back = {2,6,4,5}, double[3] ones = {1,1,1},
         double[3] zeros = {0,0,0}> {
        a = Reshape(x, groups) n = InstanceNormalization(a, ones, zeros) r = Reshape(n, back)
        s = Mul(r, g) t = Add(s, h) b = $0 axes = Constant<value_ints=[$1]>()
        y = ReduceMean(b, axes) })",
      between, Listed(axes));
}

TEST(SumThroughNorm, MovesAPoolOverWholePlanesOnly) {
  for (int seed = 0; seed < 5; ++seed) {
    EXPECT_TRUE(LinearCase(seed).Check(PooledNorm("Identity(t)", {2, 3}), "sum-through-norm"));
    EXPECT_TRUE(LinearCase(seed).Check(PooledNorm("Mul(t, h)", {3}), "sum-through-norm"));
  }
  EXPECT_FALSE(LinearCase(0).Check(PooledNorm("Identity(t)", {2}), "sum-through-norm"));
  EXPECT_FALSE(LinearCase(0).Check(PooledNorm("Mul(t, row)", {2, 3}), "sum-through-norm"));
  EXPECT_FALSE(LinearCase(0).Check(PooledNorm("Relu(t)", {2, 3}), "sum-through-norm"));
}

TEST(Identities, AVectorIsNeutralOnlyIfAllOfItIs) {
  const auto drops = [](std::string_view op, std::string_view numbers, std::string_view rule) {
    return LinearCase(0).Check(
        absl::Substitute(
            "g (double[4,3] x) => (double[] y) <double[3] v = {$1}> { a = $0(x, v) y = Abs(a) }",
            op, numbers),
        rule);
  };
  EXPECT_TRUE(drops("Mul", "1,1,1", "mul-by-one"));
  EXPECT_FALSE(drops("Mul", "1,1,2", "mul-by-one"));
  EXPECT_TRUE(drops("Add", "0,0,0", "add-zero"));
  EXPECT_FALSE(drops("Add", "0,1,0", "add-zero"));
}

TEST(MonotoneAfterExtreme, MovesEvenAReluBehindAPoolThatAConvolutionTakes) {
  const auto moves = [](int stride) {
    return LinearCase(0).Check(
        absl::Substitute(R"(g (double[2,3,10,10] x, double[4,3,3,3] w) => (double[] y) {
          a = Conv(x, w) b = Relu(a) y = MaxPool<kernel_shape=[2,2], strides=[$0,$0]>(b) })",
                         stride),
        "monotone-after-extreme");
  };
  EXPECT_TRUE(moves(2));
  EXPECT_FALSE(moves(1));
}

TEST(MonotoneAfterExtreme, PassesScalesOfBothSignsBehindAConvolution) {
  constexpr int kCases = 20;
  for (int seed = 0; seed < kCases; ++seed) {
    EXPECT_TRUE(LinearCase(seed).Check(
        R"(g (double[2,3,10,10] x, double[4,3,3,3] w) => (double[] y)
          <double[4,1,1] s = {1,-2,3,-4}, double[4,1,1] t = {-1,-2,2,1}> {
          a = Conv(x, w) b = LeakyRelu(a) c = Mul(b, s) d = Neg(c) e = Div(d, t)
          y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(e) })",
        "monotone-after-extreme"));
  }
}

TEST(MonotoneAfterExtreme, RespectsSignsAndPadding) {
  constexpr int kCases = 200;
  const std::vector<std::string> steps = {"Tanh($0)",
                                          "Neg($0)",
                                          "Mul($0, s)",
                                          "Sub(t, $0)",
                                          "Mul($0, t)",
                                          "Sigmoid($0)",
                                          "Abs($0)",
                                          "LeakyRelu<alpha=0.25>($0)",
                                          "LeakyRelu<alpha=-0.25>($0)"};
  int moved = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    LinearCase test(seed);
    const auto step = [&](std::string_view x) {
      return absl::Substitute(steps[test.Between(0, std::ssize(steps) - 1)], x);
    };
    const std::string first = step("x");
    const std::string second = step("a");
    const std::string extreme =
        seed % 2 == 0 ? absl::Substitute("y = MaxPool<kernel_shape=[3], strides=[2], pads=[$0]>(c)",
                                         Listed(test.Several(2, 0, 2)))
                      : absl::Substitute("axes = Constant<value_ints=[$0]>() y = Reduce$1(c, axes)",
                                         test.Between(0, 2), seed % 4 == 1 ? "Max" : "Min");
    const std::string text = absl::Substitute(
        R"(g (double[2,3,9] x, double s, double[3,1] t) => (double[] y) {
          a = $0 b = $1 c = Tanh(b) $2 })",
        first, second, extreme);
    moved += test.Check(text, "monotone-after-extreme") ? 1 : 0;
  }
  EXPECT_GT(moved, kCases * 3 / 4);
}

}  // namespace
}  // namespace opf
