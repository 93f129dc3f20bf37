#include "harness/conv_cases.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "support/error.h"

namespace opf {
namespace {

std::string Listed(const Ints& values) { return absl::StrJoin(values, ","); }

class ConvWriter {
 public:
  // A `wide` one has many channels, and long rows.
  ConvWriter(int seed, bool large, bool wide = false) : random_(seed), large_(large), wide_(wide) {}

  Case Write() && {
    dtype_ = Pick({0, 1, 2}) == 0 ? "f16" : Pick({0, 1, 2, 3}) == 0 ? "bf16" : "f32";
    Convolve();
    for (int64_t steps = Pick({0, 1, 2, 3}); steps > 0; --steps) AddStep();
    if (Pick({0, 1, 2}) == 0) AddTotal();
    Case test{
        absl::Substitute("graph($0) { $1 return $2$3 }", inputs_, body_, value_, other_outputs_)};
    test.options.matmul_backend = MatMulBackend::kGenerated;
    // An fp32 output of a 16-bit model has the errors of its narrowest values.
    if (narrow_ != "f32")
      test.options.precision = narrow_ == "f16" ? Precision::kFp16 : Precision::kBf16;
    if (narrow_ == "f32" && Pick({0, 1}) == 0)
      test.options.precision = Pick({0, 1}) == 0 ? Precision::kTf32 : Precision::kFp16;
    return test;
  }

 private:
  int64_t Pick(const Ints& choices) { return choices[random_() % choices.size()]; }

  std::string Input(const Ints& sizes) {
    const std::string name = absl::StrCat("%in", names_++);
    absl::SubstituteAndAppend(&inputs_, "$0$1: $2[$3]", inputs_.empty() ? "" : ", ", name, dtype_,
                              Listed(sizes));
    return name;
  }

  std::string Define(std::string_view op, std::string_view operands, std::string_view rest = "") {
    const std::string name = absl::StrCat("%v", names_++);
    absl::SubstituteAndAppend(&body_, "$0 = $1($2) $3\n", name, op, operands, rest);
    return name;
  }

  std::string Typed(const Ints& sizes) const {
    return absl::Substitute(" : $0[$1]", dtype_, Listed(sizes));
  }
  std::string Number(double value) {
    return Define("constant", "", absl::StrCat("values=[", value, "]", Typed({})));
  }

  // Sometimes it is stored with its channels last.
  std::string Image(Ints sizes) {
    if (Pick({0, 1, 2}) != 0) return Input(sizes);
    std::ranges::rotate(sizes.begin() + 1, sizes.begin() + 2, sizes.end());
    Ints order = Range(0, std::ssize(sizes));
    std::ranges::rotate(order.begin() + 1, order.end() - 1, order.end());
    return Define("transpose", Input(sizes), absl::StrCat("order=[", Listed(order), "]"));
  }

  std::array<int64_t, 2> Channels() {
    if (wide_) return {Pick({16, 28, 48, 64}), Pick({50, 64, 128, 128})};
    if (large_) return {Pick({3, 8, 16, 40, 64, 100}), Pick({8, 16, 24, 64, 130})};
    return {Pick({2, 3, 8, 20, 36}), Pick({2, 6, 16, 20})};
  }

  void Convolve() {
    const bool transposed = Pick({0, 1, 2}) == 0;
    const int64_t rank = Pick({1, 2, 2, 2, 3});
    const int64_t groups = Pick({1, 1, 1, 2});
    const auto [in, out] = Channels();
    Ints image = {Pick({1, 2, 3}), groups * in};
    Ints weights = transposed ? Ints{groups * in, out} : Ints{groups * out, in};
    sizes_ = {image[0], groups * out};
    Ints pads;
    Ints strides;
    Ints dilations;
    for (int64_t axis = 0; axis < rank; ++axis) {
      weights.push_back(rank == 3 ? Pick({1, 2, 3}) : Pick({1, 2, 3, 3, 4, 5}));
      strides.push_back(Pick({1, 1, 2, rank == 3 ? 2 : 3}));
      dilations.push_back(Pick({1, 1, 1, 2}));
      const int64_t span = (weights.back() - 1) * dilations.back() + 1;
      pads.push_back(Pick({0, span / 2}));
      const int64_t most = Ints{100, 12, 5}[rank - 1] * (large_ ? 3 : 1);
      const int64_t narrow =
          Pick(wide_ && axis + 1 == rank ? Range(40, large_ ? 200 : 130) : Range(2, most));
      const int64_t wide = std::max<int64_t>(
          (narrow - 1) * strides.back() + span - 2 * pads.back() + Pick({0, 1}), 1);
      image.push_back(transposed ? narrow : wide);
      sizes_.push_back(transposed ? wide : narrow);
    }
    const std::string sums =
        Define(transposed ? "convtranspose" : "conv", Image(image) + ", " + Input(weights),
               absl::Substitute("pads=[$0] strides=[$1] dilations=[$2]$3", Listed(pads),
                                Listed(strides), Listed(dilations), Typed(sizes_)));
    // In fp32 from here on, as the bodies of ONNX's operators are.
    narrow_ = std::exchange(dtype_, "f32");
    value_ = narrow_ == "f32" ? sums : Define("convert", sums, Typed(sizes_));
    value_ =
        Define("mul", value_ + ", " + Number(1 / std::sqrt(Product(weights) / (groups * out))));
  }

  void Pool(std::string_view reduce) {
    const Ints axes = Range(2, std::ssize(sizes_));
    Ints window;
    Ints windows = sizes_;
    for (const int64_t axis : axes) {
      window.push_back(std::min(Pick({2, 2, 3}), sizes_[axis]));
      windows[axis] = sizes_[axis] /= window.back();
    }
    windows.insert(windows.end(), window.begin(), window.end());
    value_ = Define("window", value_,
                    absl::Substitute("axes=[$0] steps=[$1] dilations=[$2]$3", Listed(axes),
                                     Listed(window), Listed(Ints(axes.size(), 1)), Typed(windows)));
    value_ =
        Define(reduce, value_,
               absl::StrCat("axes=[", Listed(Range(std::ssize(sizes_), std::ssize(windows))), "]"));
    value_ = Define("reshape", value_, Typed(sizes_));
  }

  void AddStep() {
    Ints per_channel(sizes_.size() - 1, 1);
    per_channel[0] = sizes_[1];
    const std::string axis = absl::StrCat("axes=[", Pick({1, std::ssize(sizes_) - 1}), "]");
    switch (Pick(Range(0, 7))) {
      case 0: value_ = Define("add", value_ + ", " + Input(per_channel)); break;
      case 1: value_ = Define("add", value_ + ", " + Image(sizes_)); break;
      case 2: value_ = Define("tanh", value_); break;
      case 3: Pool("reducemax"); break;
      case 4: Pool("reducesum"); break;
      case 5: value_ = Define("sub", value_ + ", " + Define("reducemax", value_, axis)); break;
      default: other_outputs_ += ", " + Narrowed(value_, Pick({0, 1}) == 0);
    }
  }

  std::string Narrowed(std::string value, bool channels_last) {
    if (narrow_ != "f32")
      value = Define("convert", value, absl::Substitute(": $0[$1]", narrow_, Listed(sizes_)));
    Ints order = Range(0, std::ssize(sizes_));
    std::ranges::rotate(order.begin() + 1, order.begin() + 2, order.end());
    return channels_last ? Define("transpose", value, absl::StrCat("order=[", Listed(order), "]"))
                         : value;
  }

  // A mean and a variance over each group of channels, or a global pool.
  void AddTotal() {
    const int64_t rows = sizes_[1] / Pick({1, 2});
    const Ints grouped = {sizes_[0], rows, Product(sizes_) / sizes_[0] / rows};
    const std::string x = Define("reshape", value_, Typed(grouped));
    if (Pick({0, 1}) == 0) {
      value_ = Define("reducemax", x, "axes=[2]");
      return;
    }
    const std::string mean = Define(
        "div", Define("reducesum", x, "axes=[2]") + ", " + Number(static_cast<double>(grouped[2])));
    const std::string centered = Define("sub", x + ", " + mean);
    value_ = Define(
        "add",
        mean + ", " + Define("reducesum", Define("mul", centered + ", " + centered), "axes=[2]"));
  }

  std::mt19937 random_;
  bool large_, wide_;
  int names_ = 0;
  std::string dtype_, narrow_, inputs_, body_, value_, other_outputs_;
  Ints sizes_;
};

// What random cases seldom reach in the persistent kernel.
std::vector<Case> PersistentPaths(int height, int width, int row) {
  const auto few_channels = [&](std::string_view before, std::string_view after) {
    return absl::Substitute(
        R"(graph(%x: f16[2,3,$2,$3]) { %w = constant() : f16[16,3,3,3] %image = $4(%x)
    %sums = conv(%image, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[2,16,$0,$1]
    %c = convert(%sums) : f32[] $5 %y = convert(%z) : f16[] return %y })",
        height, width, height + 2, width + 2, before, after);
  };
  // A quad reduces the channels, and each of its threads stores its own, or all store the same.
  const std::string shared = few_channels("neg", "%m = reducemax(%c) axes=[1] %z = sub(%c, %m)");
  const std::string reduced = few_channels("neg", "%z = reducemin(%c) axes=[1]");
  // The zeros of merged phases must not spread an infinity.
  const std::string infinite = few_channels("reciprocal", "%z = tanh(%c)");
  const std::string along_rows =
      absl::Substitute(R"(graph(%x: f16[2,16,9,$0]) { %w = constant() : f16[16,8,3,3]
    %sums = convtranspose(%x, %w) pads=[1,1] strides=[2,2] dilations=[1,1] : f16[2,8,18,$1]
    %c = convert(%sums) : f32[] %m = reducemax(%c) axes=[3] %z = sub(%c, %m)
    %y = convert(%z) : f16[] return %y, %m })",
                       row / 2, row);
  const std::string by_rows =
      absl::Substitute(R"(graph(%x: f16[2,3,3,9,$0]) { %w = constant() : f16[3,16,3,3,3]
    %sums = convtranspose(%x, %w) pads=[1,1,1] strides=[2,2,2] dilations=[1,1,1] : f16[2,16,5,17,$1]
    %c = convert(%sums) : f32[] %m = reducemax(%c) axes=[1] %z = tanh(%m)
    %y = convert(%z) : f16[] return %y })",
                       row, 2 * row - 1);
  // Runs of odd lengths go on from tile to tile.
  const std::string odd_runs =
      absl::Substitute(R"(graph(%x: f16[1,8,$0,$1]) { %w = constant() : f16[16,8,3,3]
    %y = conv(%x, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[1,16,$0,$1] return %y })",
                       4 * height + 1, width + 13);
  // A variance has many partial results, each around a value of its own.
  const std::string variance = R"(graph(%x: f16[1,2,192,256]) { %w = constant() : f16[16,2,1,3]
    %y = conv(%x, %w) pads=[0,1] strides=[1,1] dilations=[1,1] : f16[1,16,192,256] %c = convert(%y) : f32[]
    %g = reshape(%c) : f32[1,2,393216] %total = reducesum(%g) axes=[2] %count = constant() values=[393216] : f32[]
    %mean = div(%total, %count) %d = sub(%g, %mean) %squares = mul(%d, %d)
    %spread = reducesum(%squares) axes=[2] return %mean, %spread })";
  // The totals are of the results as they are stored.
  const std::string stored_totals =
      absl::Substitute(R"(graph(%x: f16[2,8,$0,$1]) { %w = constant() : f16[16,8,3,3]
    %sums = conv(%x, %w) pads=[1,1] strides=[1,1] dilations=[1,1] : f16[2,16,$0,$1] %y = relu(%sums)
    %c = convert(%y) : f32[] %total = reducesum(%c) axes=[2,3] return %y, %total })",
                       height, width);
  // So many sums of a thread leave it three channels.
  const std::string deep_window =
      absl::Substitute(R"(graph(%x: f16[2,3,24,5,$0]) { %w = constant() : f16[24,3,3,3,3]
    %sums = conv(%x, %w) pads=[0,0,1] strides=[1,1,1] dilations=[1,1,1] : f16[2,24,22,3,$0]
    %y = reducemin(%sums) axes=[2] return %y })",
                       row);
  std::vector<Case> cases;
  for (const std::string& graph : {shared, reduced, infinite, along_rows, by_rows, odd_runs,
                                   variance, stored_totals, deep_window}) {
    cases.push_back({graph,
                     graph == infinite ? Data::kWhole : Data::kRandom,
                     {.precision = Precision::kFp16, .matmul_backend = MatMulBackend::kGenerated}});
  }
  return cases;
}

}  // namespace

std::vector<Case> RandomConvolutions(int first_seed, int count, bool large) {
  std::vector<Case> cases;
  for (int seed = first_seed; seed < first_seed + count; ++seed) {
    Case test = ConvWriter(seed, large).Write();
    for (const bool mma_sync : {false, true}) {
      test.options.mma_sync = mma_sync;
      cases.push_back(test);
    }
  }
  return cases;
}

std::vector<Case> HeldWeightsConvolutions(int first_seed, int count, bool large) {
  const auto holds_weights = [](const KernelCall* kernel) {
    return kernel->variant.find("weights in registers") != std::string::npos;
  };
  std::vector<Case> cases;
  for (int seed = first_seed; std::ssize(cases) < count; ++seed) {
    if (seed > first_seed + 200 * count) throw InternalError("too few kernels hold their weights");
    Case test = ConvWriter(seed, large, /*wide=*/true).Write();
    test.options.persistent_conv_blocks = 2;
    const Plan plan = PlanFor(test, DescribeTarget("h100"));
    if (std::ranges::any_of(KernelsOf(plan.launches()), holds_weights))
      cases.push_back(std::move(test));
  }
  return cases;
}

std::vector<Case> PersistentConvolutions(int first_seed, int count, bool large) {
  std::vector<Case> cases = PersistentPaths(large ? 70 : 10, large ? 158 : 22, large ? 64 : 16);
  for (int seed = first_seed; count > 0; ++seed) {
    Case test = ConvWriter(seed, large).Write();
    if (test.options.precision == Precision::kModel) continue;
    cases.push_back(std::move(test));
    --count;
  }
  for (Case& test : cases) test.options.persistent_conv_blocks = 2;
  return cases;
}

std::vector<Case> Networks(bool large) {
  // $0 is the type, $1 and $2 the channels, and $3 and $4 the result's height and width.
  constexpr std::string_view kBlock =
      R"(graph(%x: $0[3,$5,$6,$1], %v: $0[$2,$1,1,1], %w: $0[$2,$2,1,1]) {
    %u = constant() : $0[$2,$1,3,2]
    %image = transpose(%x) order=[0,3,1,2]
    %a = conv(%image, %u) pads=[1,1] strides=[2,3] dilations=[1,2] : $0[3,$2,$3,$4]
    %b = conv(%image, %v) pads=[0,0] strides=[2,3] dilations=[1,1] : $0[3,$2,$3,$4]
    %small = constant() values=[0.03125] : $0[]
    %sum = add(%a, %b) %scaled = mul(%sum, %small) %c = tanh(%scaled)
    %taps = constant() : $0[$2,1,3,5]
    %d = conv(%c, %taps) pads=[1,2] strides=[1,1] dilations=[1,1] : $0[3,$2,$3,$4]
    %e = conv(%d, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[3,$2,$3,$4]
    %joined = concat(%e, %c) axis=1
    %y = transpose(%joined) order=[0,2,3,1]
    %z = reducemax(%e) axes=[2,3]
    return %y, %z })";
  std::vector<Case> cases;
  for (const auto& [dtype, precision] : {std::pair("f16", Precision::kModel),
                                         {"f32", Precision::kModel},
                                         {"f32", Precision::kTf32},
                                         {"f32", Precision::kBf16}}) {
    const int height = large ? 97 : 9;
    const int width = large ? 118 : 10;
    cases.push_back({.graph = absl::Substitute(kBlock, dtype, large ? 64 : 6, large ? 136 : 20,
                                               (height + 1) / 2, (width + 2) / 3, height, width),
                     .options = {.precision = precision,
                                 .matmul_backend = MatMulBackend::kGenerated,
                                 .mma_sync = !large},
                     .condition = 3});
  }
  // Gathers read the parts of each Concat.
  constexpr std::string_view kDense = R"(graph(%x: $0[2,$1,$2,16], %skip: $0[2,$1,$2,8]) {
    %image = transpose(%x) order=[0,3,1,2] %other = transpose(%skip) order=[0,3,1,2]
    %u = constant() : $0[24,16,3,3] %v = constant() : $0[16,48,3,3] %w = constant() : $0[8,32,1,1]
    %a = conv(%image, %u) pads=[1,1] strides=[1,1] dilations=[1,1] : $0[2,24,$1,$2]
    %first = tanh(%a) %three = concat(%image, %first, %other) axis=1
    %b = conv(%three, %v) pads=[1,1] strides=[1,1] dilations=[1,1] : $0[2,16,$1,$2]
    %two = concat(%b, %image) axis=1
    %y = conv(%two, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : $0[2,8,$1,$2] return %y })";
  for (const char* dtype : {"f16", "f32"}) {
    cases.push_back({.graph = absl::Substitute(kDense, dtype, large ? 61 : 5, large ? 70 : 6),
                     .options = {.matmul_backend = MatMulBackend::kGenerated, .mma_sync = !large},
                     .condition = 3});
  }
  if (large) cases.insert(cases.end(), {SequenceConvolution("f16"), SequenceConvolution("f32")});
  return cases;
}

Case LargePatches() {
  return {.graph = R"(graph(%x: f32[2,2,70,99]) { %w = constant() : f32[9,2,33,32]
    %y = conv(%x, %w) pads=[0,0] strides=[33,32] dilations=[1,1] : f32[2,9,2,3] return %y })",
          .options = {.matmul_backend = MatMulBackend::kGenerated}};
}

Case SequenceConvolution(std::string_view dtype) {
  return {.graph = absl::Substitute(R"(graph(%x: $0[3,1001,64]) { %w = constant() : $0[136,64,3]
    %sequence = transpose(%x) order=[0,2,1]
    %c = conv(%sequence, %w) pads=[2] strides=[2] dilations=[2] : $0[3,136,501]
    %y = transpose(%c) order=[0,2,1] return %y })",
                                    dtype),
          .options = {.matmul_backend = MatMulBackend::kGenerated}};
}

std::vector<Case> RepeatedConvolutions() {
  // The mean is a thousand times the deviation, which a plain sum of squares would not survive.
  constexpr std::string_view kNorm = R"(graph(%x: f32[6,2,258,256], %w: f32[16,2,3,1]) {
    %sums = conv(%x, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f32[6,16,256,256]
    %bias = constant() values=[$0] : f32[]
    %count = constant() values=[262144] : f32[]
    %shifted = add(%sums, %bias) %g = reshape(%shifted) : f32[6,4,262144]
    %total = reducesum(%g) axes=[2] %mean = div(%total, %count) %d = sub(%g, %mean)
    %squares = mul(%d, %d) %spread = reducesum(%squares) axes=[2]
    $1 })";
  const PassOptions options = {.matmul_backend = MatMulBackend::kGenerated};
  return {
      {.graph = absl::Substitute(kNorm, 1, "%y = div(%d, %spread) return %y"), .options = options},
      {.graph = absl::Substitute(kNorm, 2500, "return %spread"), .options = options},
      RepeatedHalfConvolution("%y = tanh(%normed)"),
      RepeatedHalfConvolution("%y = add(%normed, %biased)")};
}

Case RepeatedHalfConvolution(std::string_view after) {
  return {.graph = absl::Substitute(R"(graph(%x: f16[29,2,202,191], %w: f16[12,2,3,1]) {
    %sums = conv(%x, %w) pads=[0,0] strides=[1,1] dilations=[1,1] : f16[29,12,200,191]
    %bias = constant() values=[1,2,3,4,-5,6,0,8,9,-1,-2,3] : f16[12,1,1]
    %gain = constant() values=[2,-1,0.5,3,1,0,-2,1,0.25,4,-3,1] : f16[12,1,1]
    %count = constant() values=[152800] : f32[]
    %biased = add(%sums, %bias) %groups = reshape(%biased) : f16[29,3,152800]
    %g = convert(%groups) : f32[29,3,152800]
    %total = reducesum(%g) axes=[2] %mean = div(%total, %count) %d = sub(%g, %mean)
    %squares = mul(%d, %d) %spread = reducesum(%squares) axes=[2] %variance = div(%spread, %count)
    %epsilon = constant() values=[1e-5] : f32[] %positive = add(%variance, %epsilon)
    %deviation = sqrt(%positive) %scale = reciprocal(%deviation) %standard = mul(%d, %scale)
    %narrow = convert(%standard) : f16[29,3,152800] %image = reshape(%narrow) : f16[29,12,200,191]
    %gained = mul(%gain, %image) %normed = sub(%gained, %bias) $0 return %y })",
                                    after),
          .options = {.matmul_backend = MatMulBackend::kGenerated}};
}

}  // namespace opf
