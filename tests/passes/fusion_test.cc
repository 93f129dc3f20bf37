// Which nodes share a kernel, why the rest do not, and the index arithmetic inside.
#include <gmock/gmock.h>

#include <random>

#include "absl/strings/substitute.h"
#include "codegen/scalar/scalar_program.h"
#include "harness/kernel_cases.h"
#include "harness/random_graph.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/text.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

using absl::Substitute;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Fused {
  Compiled compiled;
  std::vector<std::string> emitters, refusals;
};

Fused Fuse(const std::string& text,
           const PassOptions& options = {.matmul_backend = MatMulBackend::kLibrary}) {
  Fused fused{Compile(ParseGraph(text), {.passes = options}, DescribeTarget("h100"))};
  for (const Launch* launch : fused.compiled.plan.launches()) {
    fused.emitters.emplace_back(Name(launch->emitter));
  }
  for (const Remark& remark : fused.compiled.remarks) {
    if (remark.kind == Remark::Kind::kRefused) fused.refusals.push_back(remark.reason);
  }
  return fused;
}

TEST(Fusion, SplittingFp32TakesAKernelOnlyWhereTheMatMulIsLarge) {
  const auto emitters = [](int rows) {
    const std::string text = Substitute(R"(graph(%x: f32[$0,768]) {
      %u = constant() : f32[768,3072] %v = constant() : f32[3072,768]
      %top = reducemax(%x) axes=[1] %n = div(%x, %top) %p = matmul(%n, %u) %e = erf(%p)
      %g = mul(%p, %e) %q = matmul(%g, %v) %s = reducesum(%q) axes=[1] %y = div(%q, %s)
      return %y })",
                                        rows);
    return Fuse(text, {}).emitters;
  };
  EXPECT_THAT(emitters(512), ElementsAre("row", "tile", "tile", "row"));
  EXPECT_THAT(emitters(4096), ElementsAre("row", "tile", "row", "tile", "row"));
}

TEST(Fusion, AGateStaysInItsMatMulThoughItsResultIsSplit) {
  const Fused fused = Fuse(R"(graph(%x: f32[16384,576]) {
      %u = constant() : f32[576,1536] %v = constant() : f32[576,1536]
      %w = constant() : f32[1536,576] %p = matmul(%x, %u) %q = matmul(%x, %v) %s = sigmoid(%p)
      %g = mul(%s, %q) %y = matmul(%g, %w) return %y })",
                           {});
  ASSERT_THAT(fused.emitters, ElementsAre("row", "tile", "row", "tile"));
  EXPECT_THAT(Names(fused.compiled.plan.launches()[1]->origins), Contains("g"));
}

TEST(Fusion, ElementwiseWorkAndMovementAreOneKernel) {
  const std::string text = R"(graph(%x: f32[64,32], %b: f32[64]) {
    %e = exp(%x) %t = transpose(%e) order=[1,0] %s = add(%t, %b) %y = tanh(%s) return %y, %s })";
  const Fused fused = Fuse(text);
  ASSERT_THAT(fused.emitters, ElementsAre("loop"));
  EXPECT_THAT(fused.refusals, IsEmpty());
  const Launch& launch = *fused.compiled.plan.launches()[0];
  EXPECT_THAT(Names(launch.origins), ElementsAre("e", "t", "s", "y"));
  EXPECT_EQ(launch.cost.bytes, (3 * 64 * 32 + 64) * 4);
  EXPECT_EQ(Fuse(text, {.fuse = false}).emitters.size(), 3);  // A view is free.
}

TEST(Fusion, SoftmaxIsOneKernelWhileARowFitsOnChip) {
  EXPECT_THAT(Fuse(Softmax("f32[4096,768]", 1).graph).emitters, ElementsAre("row"));
  EXPECT_THAT(Fuse(Softmax("f16[4096,32768]", 1).graph).emitters, ElementsAre("row"));
  const Fused split = Fuse(Softmax("f32[64,1000000]", 1).graph);
  EXPECT_GT(split.emitters.size(), 1);
  EXPECT_THAT(split.refusals, testing::Not(IsEmpty()));
}

TEST(Fusion, ALongSoftmaxStoresOnlyItsResult) {
  int64_t bytes = 0;
  const Fused fused = Fuse(Softmax("f16[8,1000000]", 1).graph);
  for (const Launch* launch : fused.compiled.plan.launches()) bytes += launch->cost.bytes;
  constexpr int64_t kOnePass = 16000000;
  EXPECT_EQ(bytes / kOnePass, 4);
}

TEST(Fusion, ReductionsAlongDifferentAxesStayApart) {
  const Fused fused = Fuse(R"(graph(%x: f32[512,512]) {
    %r = reducesum(%x) axes=[1] %d = sub(%x, %r) %y = reducemax(%d) axes=[0] return %y })");
  EXPECT_THAT(fused.emitters, ElementsAre("row", "row"));
  EXPECT_THAT(fused.refusals, ElementsAre(HasSubstr("does not run along the kernel's rows")));
}

TEST(Fusion, CostlyWorkIsNotRepeatedUnderABroadcast) {
  const Fused fused = Fuse(R"(graph(%x: f32[8192,4096], %g: f32[4096]) {
    %a = pow(%g, %g) %b = pow(%a, %g) %c = pow(%b, %a) %y = mul(%x, %c) return %y })");
  EXPECT_THAT(fused.emitters, ElementsAre("loop", "loop"));
  EXPECT_THAT(fused.refusals, ElementsAre(HasSubstr("one kernel would take")));
}

Fused LinearReluDiv(std::string_view divisor) {
  return Fuse(Substitute(R"(graph(%x: f32[1024,8192], %w: f32[16,8192]) {
    %b = constant() : f32[16] %c = constant() $0
    %p = matmul(%x, %w, %b) transpose_b %r = relu(%p) %y = div(%r, %c) return %y })",
                         divisor));
}

TEST(Fusion, LinearReluDivIsOneLibraryCall) {
  const Fused fused = LinearReluDiv("values=[2] : f32[]");
  ASSERT_THAT(fused.emitters, ElementsAre("library"));
  const auto& call = std::get<CublasLtCall>(fused.compiled.plan.launches()[0]->candidates[0]);
  EXPECT_EQ(call.alpha, 0.5);
  EXPECT_EQ(call.addend, CublasLtCall::Addend::kBias);
  EXPECT_EQ(call.activation, CublasLtCall::Activation::kRelu);
}

TEST(Fusion, OtherDivisorsTakeOneMoreKernel) {
  for (const char* divisor : {"values=[-2] : f32[]", "values=[0] : f32[]", ": f32[16]"}) {
    const Fused fused = LinearReluDiv(divisor);
    EXPECT_THAT(fused.emitters, ElementsAre("library", "loop"));
    EXPECT_THAT(fused.refusals, ElementsAre(HasSubstr("epilogue")));
  }
}

TEST(Fusion, TheLibraryReadsThroughViews) {
  EXPECT_THAT(Fuse(R"(graph(%q: f16[128,512], %k: f16[128,8,64]) {
    %h = reshape(%q) : f16[128,8,64] %a = transpose(%h) order=[1,0,2]
    %b = transpose(%k) order=[1,2,0] %p = matmul(%a, %b) %y = reshape(%p) : f16[1024,128]
    return %y })")
                  .emitters,
              ElementsAre("library"));
}

Fused OnTensorCores(std::string_view after) {
  return Fuse(Substitute(R"(graph(%x: f16[512,256]) {
    %w = constant() : f16[256,1024] %b = constant() : f16[1024] %p = matmul(%x, %w, %b) $0
    return %y })",
                         after),
              {.matmul_backend = MatMulBackend::kGenerated});
}

TEST(Tiles, AnEpilogueTakesWhatNeedsFewColumns) {
  for (const char* after :
       {"%e = erf(%p) %y = mul(%p, %e)",
        "%g = reshape(%p) : f16[512,32,32] %m = reducemax(%g) axes=[2] %y = sub(%g, %m)",
        "%g = reshape(%p) : f16[512,16,64] %y = transpose(%g) order=[1,0,2]",
        "%v = constant() : f16[256,1024] %c = constant() : f16[1024] %u = matmul(%x, %v, %c) "
        "%s = sigmoid(%p) %y = mul(%s, %u)"}) {
    EXPECT_THAT(OnTensorCores(after).emitters, ElementsAre("tile")) << after;
  }
}

TEST(Tiles, ASumOverWholeRowsNeverStoresTheMatMul) {
  const Fused fused = OnTensorCores("%s = sigmoid(%p) %y = reducesum(%s) axes=[1]");
  ASSERT_EQ(fused.emitters.size(), 2);
  EXPECT_EQ(fused.compiled.plan.launches()[1]->cost.bytes, 512 * (1024 / 64 * 4 + 2));
}

TEST(Tiles, WhatNeedsWholeRowsTwiceIsAKernelOfItsOwn) {
  const Fused fused = OnTensorCores("%m = reducemax(%p) axes=[1] %y = sub(%p, %m)");
  EXPECT_THAT(fused.emitters, ElementsAre("tile", "row"));
  EXPECT_THAT(fused.refusals, ElementsAre(HasSubstr("epilogue")));
}

TEST(Tiles, Fp32IsSplitWhereThatPaysAndIsAllowed) {
  const auto emitters = [](int rows, const PassOptions& options) {
    return Fuse(Substitute(R"(graph(%x: f32[$0,1024]) {
      %v = constant() : f32[1024,1024] %w = constant() : f32[1024,1024]
      %q = matmul(%x, %v) %k = matmul(%x, %w) return %q, %k })",
                           rows),
                options)
        .emitters;
  };
  EXPECT_THAT(emitters(4096, {}), ElementsAre("row", "tile", "tile"));
  EXPECT_THAT(emitters(4, {}), ElementsAre("row", "row"));
  for (const auto& plain :
       {emitters(5, {}), emitters(4096, {.strict = true}), emitters(4096, {.fuse = false}),
        emitters(4096, {.matmul_backend = MatMulBackend::kLibrary})}) {
    EXPECT_THAT(plain, ElementsAre("library", "library"));
  }
}

TEST(Fusion, NoMergeMakesACycle) {
  const Fused fused = Fuse(R"(graph(%x: f32[64,64], %w: f32[64,64]) {
    %e = exp(%x) %p = matmul(%e, %w) %y = mul(%p, %e) return %y })");
  EXPECT_THAT(fused.emitters, ElementsAre("loop", "library", "loop"));
  EXPECT_THAT(fused.refusals, Contains(HasSubstr("must run between them")));
}

TEST(Fusion, WorkOnWeightsAloneIsPreparedOnce) {
  const Fused fused = Fuse(R"(graph(%x: f32[300,300]) {
    %w = constant() : f32[300,300] %e = exp(%w) %y = mul(%x, %e) return %y })");
  EXPECT_THAT(fused.emitters, ElementsAre("loop"));
  EXPECT_EQ(fused.compiled.plan.preparation.size(), 1);
}

TEST(Fusion, ADeepChainBecomesAFewKernels) {
  constexpr int kDepth = 1000;
  std::string text = "graph(%v0: f32[1000]) {";
  for (int i = 0; i < kDepth; ++i) {
    absl::SubstituteAndAppend(&text, " %v$0 = $1(%v$2, %v0)", i + 1, i % 2 == 0 ? "add" : "mul", i);
  }
  EXPECT_LE(Fuse(absl::StrCat(text, " return %v", kDepth, " }")).emitters.size(), 8);
}

TEST(Fusion, AChainOfShufflesDoesNotGrowExponentially) {
  constexpr int kDepth = 24;
  std::string text = "graph(%v0: f32[4096]) {";
  for (int i = 0; i < kDepth; ++i) {
    absl::SubstituteAndAppend(&text, R"(
      %r$0 = reshape(%v$0) : f32[$2,$3] %t$0 = transpose(%r$0) order=[1,0]
      %f$0 = reshape(%t$0) : f32[4096] %v$1 = add(%f$0, %v$0))",
                              i, i + 1, 2 << i % 7, 2048 >> i % 7);
  }
  const Fused fused = Fuse(absl::StrCat(text, " return %v", kDepth, " }"));
  for (const KernelCall* call : KernelsOf(fused.compiled.plan.launches())) {
    EXPECT_LT(call->source.size(), 500'000);
  }
}

// The pipeline verifies the graph after each pass.
TEST(RandomGraphs, FusedAndUnfusedMeanTheSame) {
  for (int seed = 1000; seed < 1300; ++seed) {
    const Case test{RandomGraph(seed), Data::kWhole};
    SCOPED_TRACE(test.graph);
    const std::vector<Tensor> inputs = InputsFor(test);
    const std::vector<Tensor> expected = ExpectedOutputs(test, inputs);
    for (const bool fuse : {false, true}) {
      ExpectOutputs(
          test,
          Evaluate(Fuse(test.graph, {.fuse = fuse, .matmul_backend = MatMulBackend::kLibrary})
                       .compiled.graph,
                   inputs),
          expected);
    }
  }
}

TEST(RandomGraphs, ASecondSimplifyChangesNothing) {
  for (int seed = 1000; seed < 1300; ++seed) {
    Graph graph = ParseGraph(RandomGraph(seed));
    PassContext context;
    RunPasses({SimplifyPass()}, graph, context);
    const std::string once = ToText(graph);
    RunPasses({SimplifyPass()}, graph, context);
    EXPECT_EQ(ToText(graph), once);
  }
}

// Index expressions over two variables, each beside its value at every point.
class IndexTable {
 public:
  struct Entry {
    Index index;
    Ints values;
  };

  IndexTable(int64_t height, int64_t width) : width_(width), points_(height * width) {
    entries_ = {{program_.Variable("y", height, Varies::kWithExtent)},
                {program_.Variable("x", width, Varies::kPerColumn)}};
    for (int64_t point = 0; point < points_; ++point) {
      entries_[0].values.push_back(point / width);
      entries_[1].values.push_back(point % width);
    }
  }

  void CheckOneMore(std::mt19937& random) {
    constexpr std::array<int64_t, 10> kNumbers = {1, 2, 3, 4, 6, 8, 12, 16, 24, 35};
    const auto number = [&] { return kNumbers[random() % kNumbers.size()]; };
    const Entry& a = entries_[random() % entries_.size()];
    const Entry& b = entries_[random() % entries_.size()];
    const int64_t scale = random() % 4 == 0 ? -number() : number();
    const int64_t weight = static_cast<int64_t>(random() % 3) - 1;
    const int64_t offset = random() % 2 == 0 ? 0 : number() * number() - 30;
    const int64_t divisor = number();
    const bool divides = random() % 2 == 0;

    const Index sum = a.index * scale + b.index * weight + offset;
    Entry next{divides ? program_.Divide(sum, divisor) : program_.Remainder(sum, divisor)};
    const Scalar below = program_.Below(sum, divisor);
    bool is_defined = true;
    for (int64_t point = 0; point < points_; ++point) {
      const int64_t value = a.values[point] * scale + b.values[point] * weight + offset;
      next.values.push_back(divides ? value / divisor : value % divisor);
      // A negative position is masked, as under a Pad, but the other points must still be right.
      is_defined &= value >= 0;
      if (value < 0) continue;
      ASSERT_EQ(ValueOf(next.index, point), next.values.back());
      ASSERT_EQ(ValueOf(below, point) != 0, value < divisor);
    }
    if (is_defined) entries_.push_back(std::move(next));
  }

 private:
  int64_t ValueOf(const Index& index, int64_t point) const {
    int64_t sum = index.constant;
    for (const auto& [scalar, coefficient] : index.terms)
      sum += coefficient * ValueOf(scalar, point);
    return sum;
  }

  // As a kernel computes it, with unsigned division.
  int64_t ValueOf(Scalar scalar, int64_t point) const {
    using Kind = Instruction::Kind;
    const Instruction& instruction = program_[scalar];
    const int64_t operand = ValueOf(instruction.index, point);
    switch (instruction.kind) {
      case Kind::kVariable: return instruction.name == "y" ? point / width_ : point % width_;
      case Kind::kQuotient: return static_cast<uint32_t>(operand) / instruction.number;
      case Kind::kRemainder: return static_cast<uint32_t>(operand) % instruction.number;
      case Kind::kBelow: return operand < instruction.number ? 1 : 0;
      default: return instruction.number;
    }
  }

  int64_t width_, points_;
  ScalarProgram program_;
  std::vector<Entry> entries_;
};

TEST(IndexArithmetic, AgreesWithBruteForce) {
  for (int seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    IndexTable table(1 + seed % 13, 1 + seed % 8);
    for (int step = 0; step < 16; ++step) table.CheckOneMore(random);
  }
}

TEST(IndexArithmetic, AReshapeCostsNothingWithinRange) {
  ScalarProgram program;
  const Index row = program.Variable("row", 100, Varies::kWithExtent);
  const Index column = program.Variable("column", 64, Varies::kPerColumn);
  EXPECT_EQ(program.Divide(row * 64 + column, 64), row);
  EXPECT_EQ(program.Remainder(row * 64 + column, 64), column);
  EXPECT_FALSE(program.relies_on_extent());
  EXPECT_NE(program.Divide(row * 64 + column + 1, 64), row);
  EXPECT_EQ(program.Remainder(row, 100), row);
  EXPECT_TRUE(program.relies_on_extent());
}

}  // namespace
}  // namespace opf
