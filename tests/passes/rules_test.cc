// Each rule, and the near miss that it must leave alone.
#include <gmock/gmock.h>

#include "absl/strings/match.h"
#include "absl/strings/substitute.h"
#include "codegen/legalize.h"
#include "ir/graph/text.h"
#include "passes/pass.h"
#include "passes/rewrite/simplify.h"

namespace opf {
namespace {

using absl::Substitute;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

struct Rewritten {
  std::string text;
  std::vector<std::string> applied;   // Rules.
  std::vector<std::string> declined;  // Reasons.
  std::vector<Remark> remarks;
};

Rewritten RunPass(const Pass& pass, std::string_view inputs, std::string_view body,
                  const PassOptions& options) {
  Graph graph = ParseGraph(Substitute("graph($0) { $1 $2 }", inputs, body,
                                      absl::StrContains(body, "return") ? "" : "return %y"));
  PassContext context{options};
  context.options.device = DescribeTarget("h100");
  RunPasses({pass}, graph, context);
  Rewritten result{.text = ToText(graph), .remarks = context.remarks};
  for (const Remark& remark : context.remarks) {
    if (remark.kind == Remark::Kind::kRewritten) result.applied.push_back(remark.rule);
    if (remark.kind == Remark::Kind::kDeclined) result.declined.push_back(remark.reason);
  }
  return result;
}

Rewritten Simplify(std::string_view inputs, std::string_view body,
                   const PassOptions& options = {}) {
  return RunPass(SimplifyPass(), inputs, body, options);
}

Rewritten Legalize(std::string_view inputs, std::string_view body,
                   const PassOptions& options = {.matmul_backend = MatMulBackend::kLibrary}) {
  return RunPass(LegalizePass(), inputs, body, options);
}

Rewritten WithConstant(std::string_view dtype, std::string_view expression, std::string_view value,
                       const PassOptions& options = {}, std::string_view shape = "") {
  return Simplify(
      Substitute("%x: $0[4]", dtype),
      Substitute("%c = constant() values=[$0] : $1[$2] %y = $3", value, dtype, shape, expression),
      options);
}

const auto kIsIdentity = HasSubstr("return %x\n");

TEST(Identities, NeutralOperandsGo) {
  EXPECT_THAT(WithConstant("f32", "mul(%c, %x)", "1").text, kIsIdentity);
  EXPECT_THAT(WithConstant("i32", "div(%x, %c)", "1").text, kIsIdentity);
  EXPECT_THAT(WithConstant("f16", "add(%c, %x)", "0").text, kIsIdentity);
  EXPECT_THAT(WithConstant("f32", "sub(%x, %c)", "0").text, kIsIdentity);
  EXPECT_THAT(WithConstant("bool", "and(%x, %c)", "1").text, kIsIdentity);
  EXPECT_THAT(WithConstant("bool", "or(%x, %c)", "0").text, kIsIdentity);
}

TEST(Identities, OperandsThatOnlyLookNeutralStay) {
  EXPECT_THAT(WithConstant("f32", "div(%c, %x)", "1").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "sub(%c, %x)", "0").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "mul(%x, %c)", "0").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "mul(%x, %c)", "1.0000001").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "mul(%x, %c)", "1", {}, "1,1").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "add(%x, %c)", "0", {.strict = true}).applied, IsEmpty());
}

TEST(Identities, InvolutionsCancelAndRepeatsDrop) {
  EXPECT_THAT(Simplify("%x: f32[4]", "%a = neg(%x) %y = neg(%a)").text, kIsIdentity);
  EXPECT_THAT(Simplify("%x: f32[4]", "%a = relu(%x) %y = relu(%a)").text, HasSubstr("return %a"));
  EXPECT_THAT(Simplify("%x: f32[4]", "%a = reciprocal(%x) %y = reciprocal(%a)").applied, IsEmpty());
  EXPECT_THAT(Simplify("%x: f32[4]", "%a = neg(%x) %y = relu(%a)").applied, IsEmpty());
}

TEST(Identities, TransposesCompose) {
  const auto twice = [](std::string_view first, std::string_view second) {
    return Simplify(
        "%x: f32[2,3,4]",
        Substitute("%a = transpose(%x) order=[$0] %y = transpose(%a) order=[$1]", first, second));
  };
  EXPECT_THAT(twice("1,2,0", "2,0,1").text, kIsIdentity);
  EXPECT_THAT(twice("1,0,2", "0,2,1").text, HasSubstr("transpose(%x) order=[1,2,0]"));
}

TEST(Identities, ATransposeThatMovesNoDataIsAReshape) {
  EXPECT_THAT(Simplify("%x: f32[2,1,4]", "%y = transpose(%x) order=[1,0,2]").text,
              HasSubstr("reshape(%x) : f32[1,2,4]"));
  EXPECT_THAT(Simplify("%x: f32[2,1,4]", "%y = transpose(%x) order=[2,1,0]").applied, IsEmpty());
}

TEST(Identities, ReshapesMergeWithSymbolicSizes) {
  const auto back_to = [](std::string_view shape) {
    return Simplify("%x: f32[n,6]",
                    Substitute("%a = reshape(%x) : f32[2*n,3] %y = reshape(%a) : f32[$0]", shape));
  };
  EXPECT_THAT(back_to("n,6").text, kIsIdentity);
  EXPECT_THAT(back_to("6,n").text, HasSubstr("reshape(%x) : f32[6,n]"));
}

TEST(Identities, CastsMergeOnlyThroughATypeThatLosesNothing) {
  const auto through = [](std::string_view outer, std::string_view inner) {
    return Simplify(Substitute("%x: $0[4]", outer),
                    Substitute("%a = cast(%x) : $1[4] %y = cast(%a) : $0[4]", outer, inner));
  };
  for (const auto& [outer, inner] : {std::pair("f16", "f32"), {"u8", "i16"}, {"bool", "f16"}}) {
    EXPECT_THAT(through(outer, inner).text, kIsIdentity);
  }
  for (const auto& [outer, inner] :
       {std::pair("f32", "f16"), {"f16", "bf16"}, {"f32", "i64"}, {"i32", "f32"}, {"i8", "u16"}}) {
    EXPECT_THAT(through(outer, inner).applied, IsEmpty()) << outer << " through " << inner;
  }
}

TEST(Identities, MaxWithZeroIsRelu) {
  EXPECT_THAT(WithConstant("f32", "max(%c, %x)", "0").text, HasSubstr("relu(%x)"));
  EXPECT_THAT(WithConstant("f32", "max(%x, %c)", "0.1").applied, IsEmpty());
  EXPECT_THAT(WithConstant("f32", "min(%x, %c)", "0").applied, IsEmpty());
}

TEST(Identities, OnlyAnExactReciprocalReplacesADivision) {
  EXPECT_THAT(WithConstant("f32", "div(%x, %c)", "-4").text,
              AllOf(HasSubstr("values=[-0.25]"), HasSubstr("mul(%x")));
  EXPECT_THAT(WithConstant("f32", "div(%x, %c)", "3").applied, IsEmpty());
  EXPECT_THAT(WithConstant("i32", "div(%x, %c)", "4").applied, IsEmpty());
  // The reciprocal of 2^-16 overflows in fp16.
  EXPECT_THAT(WithConstant("f16", "div(%x, %c)", "1.52587890625e-5").applied, IsEmpty());
}

TEST(FoldConstants, SmallValuesFoldAndLargeOnesWaitForTheDevice) {
  EXPECT_THAT(Simplify("", "%c = constant() values=[4,9] : f32[2] %y = sqrt(%c)").text,
              AllOf(HasSubstr("values=[2,3]"), Not(HasSubstr("sqrt"))));
  EXPECT_THAT(Simplify("", "%c = constant() : f32[300,300] %y = exp(%c)").applied, IsEmpty());
}

TEST(FoldConstants, AFileDoesNotGrow) {
  const char* outer_sum = "%a = constant() : f32[50,1] %b = constant() : f32[50] %y = add(%a, %b)";
  EXPECT_THAT(Simplify("", outer_sum).applied, ElementsAre("fold-constants"));
  EXPECT_THAT(Simplify("", outer_sum, {.portable = true}).applied, IsEmpty());
}

TEST(MergeDuplicates, TwinsMergeAndSoDoTheirReaders) {
  EXPECT_THAT(Simplify("%x: f32[4], %z: f32[4]",
                       "%a = add(%x, %z) %b = add(%z, %x) "
                       "%c = exp(%a) %d = exp(%b) return %c, %d")
                  .text,
              HasSubstr("return %c, %c"));
}

TEST(MergeDuplicates, NearTwinsStay) {
  for (const char* twins : {
           "%a = sub(%x, %z) %b = sub(%z, %x)",
           "%a = cast(%x) : f16[4,4] %b = cast(%x) : bf16[4,4]",
           "%a = matmul(%x, %z) %b = matmul(%x, %z) transpose_b",
           "%a = matmul(%x, %z) %b = matmul(%x, %z) alpha=1.0000001",
           "%a = reducesum(%x) axes=[0] %b = reducemax(%x) axes=[0]",
           "%a = constant() values=[0] : f32[] %b = constant() values=[-0] : f32[]",
           "%a = constant() values=[0] : f32[] %b = constant() values=[0] : i32[]",
       }) {
    EXPECT_THAT(Simplify("%x: f32[4,4], %z: f32[4,4]", absl::StrCat(twins, " return %a, %b")).text,
                HasSubstr("return %a, %b"));
  }
}

// relu(x @ w + bias) / divisor
struct Chain {
  std::string dtype = "f32";
  std::string bias = "5,-10";
  std::string divisor = "5";
  std::string outputs = "%y";
  PassOptions options;

  Rewritten Simplified() const {
    return Simplify(
        Substitute("%x: $0[3,4], %w: $0[4,2]", dtype),
        Substitute(R"(%b = constant() values=[$1] : $0[2]
                                  %c = constant() values=[$2] : $0[$3]
                                  %p = matmul(%x, %w) %s = add(%p, %b) %r = relu(%s)
                                  %y = div(%r, %c) return $4)",
                   dtype, bias, divisor, absl::StrContains(divisor, ',') ? "2" : "", outputs),
        options);
  }
};

TEST(MatMulRules, APositiveDivisorFoldsThroughRelu) {
  const Rewritten result = Chain{}.Simplified();
  EXPECT_THAT(result.text, AllOf(HasSubstr("alpha=0.2 "), HasSubstr("values=[1,-2]"),
                                 HasSubstr("relu("), Not(HasSubstr("div("))));
  ASSERT_THAT(result.applied, ElementsAre("add-into-product", "scale-through-relu"));
  EXPECT_THAT(Names(result.remarks.back().origins), ElementsAre("p", "s", "r", "y"));
}

TEST(MatMulRules, OtherDivisorsStayAndSayWhy) {
  const std::vector<std::pair<Chain, std::string>> misses = {
      {{.divisor = "-5"}, "only a positive scale"},
      {{.divisor = "0"}, "only a positive scale"},
      {{.divisor = "nan"}, "only a positive scale"},
      {{.divisor = "inf"}, "alpha, a normal fp32 number"},
      {{.divisor = "3e38"}, "alpha, a normal fp32 number"},
      {{.dtype = "f64"}, "alpha, a normal fp32 number"},
      {{.divisor = "3,5"}, "not one number"},
      {{.dtype = "f16", .bias = "1,-60000", .divisor = "0.3"}, "would not be finite"},
      {{.dtype = "f16", .bias = "0.01,0.02", .divisor = "3000"}, "would be subnormal"},
      {{.outputs = "%y, %r"}, "ReLU is read elsewhere"},
      {{.outputs = "%y, %s"}, "matmul is read elsewhere"},
  };
  for (const auto& [chain, reason] : misses) {
    const Rewritten result = chain.Simplified();
    EXPECT_THAT(result.text, AllOf(HasSubstr("div("), Not(HasSubstr("alpha"))));
    EXPECT_THAT(result.declined, ElementsAre(HasSubstr(reason))) << result.text;
  }
}

TEST(MatMulRules, NothingFoldsForIntegersOrWhenStrict) {
  EXPECT_THAT(Chain{.dtype = "i32"}.Simplified().applied, IsEmpty());
  EXPECT_THAT(Chain{.options = {.strict = true}}.Simplified().applied, IsEmpty());
}

Rewritten AfterMatMul(std::string_view body, const PassOptions& options = {}) {
  return Simplify("%x: f32[3,4], %w: f32[4,2], %row: f32[2], %column: f32[3,1], %more: f32[5,1,2]",
                  absl::StrCat("%c = constant() values=[-3] : f32[] %p = matmul(%x, %w) ", body),
                  options);
}

TEST(MatMulRules, AnyScaleFoldsWithoutRelu) {
  EXPECT_THAT(AfterMatMul("%y = mul(%c, %p)").text, HasSubstr("matmul(%x, %w) alpha=-3 "));
  EXPECT_THAT(AfterMatMul("%y = div(%c, %p)").applied, IsEmpty());
  EXPECT_THAT(AfterMatMul("%s = add(%p, %row) %y = mul(%s, %c)").declined,
              ElementsAre("the bias is not a constant"));
}

TEST(MatMulRules, OnlyARowOrAStoredMatrixBecomesTheAddend) {
  EXPECT_THAT(AfterMatMul("%y = add(%row, %p)").text, HasSubstr("matmul(%x, %w, %row)"));
  EXPECT_THAT(AfterMatMul("%y = add(%p, %column)").applied, IsEmpty());
  EXPECT_THAT(AfterMatMul("%y = add(%p, %more)").applied, IsEmpty());
  EXPECT_THAT(AfterMatMul("%y = add(%p, %row) return %y, %p").applied, IsEmpty());
}

TEST(MatMulRules, ConstantBiasesMerge) {
  EXPECT_THAT(
      AfterMatMul("%b = constant() values=[1,2] : f32[2] %s = add(%p, %b) %y = sub(%s, %c)").text,
      AllOf(HasSubstr("values=[4,5]"), Not(HasSubstr("sub("))));
  EXPECT_THAT(AfterMatMul("%y = sub(%c, %p)").applied, IsEmpty());
}

TEST(MatMulRules, ATransposeBecomesAFlag) {
  EXPECT_THAT(Simplify("%x: f32[4,3]", "%t = transpose(%x) order=[1,0] %y = matmul(%t, %x)").text,
              HasSubstr("matmul(%x, %x) transpose_a :"));
  EXPECT_THAT(
      Simplify("%x: f32[4,4]", "%t = transpose(%x) order=[1,0] %y = matmul(%x, %t) transpose_b")
          .text,
      HasSubstr("matmul(%x, %x) :"));
}

TEST(MatMulRules, AFileKeepsABatchedMatMulPlain) {
  const auto biased = [](bool portable) {
    return Simplify("%x: f32[2,3,3], %b: f32[3]", "%p = matmul(%x, %x) %y = add(%p, %b)",
                    {.portable = portable});
  };
  EXPECT_THAT(biased(false).applied, ElementsAre("add-into-product"));
  EXPECT_THAT(biased(true).applied, IsEmpty());
}

TEST(Legalizing, AReductionOfNothingIsItsIdentity) {
  EXPECT_THAT(Legalize("%x: f32[3,0]", "%y = reducemax(%x) axes=[1]").text,
              AllOf(HasSubstr("values=[-inf,-inf,-inf]"), Not(HasSubstr("reducemax"))));
}

TEST(Legalizing, OnlyARowThatDoesNotFitOnChipIsSplit) {
  const auto sum = [](std::string_view shape, int axis) {
    return Legalize(Substitute("%x: f16[$0]", shape),
                    Substitute("%y = reducesum(%x) axes=[$0]", axis));
  };
  EXPECT_THAT(sum("2,4096", 1).applied, IsEmpty());
  EXPECT_THAT(sum("2,1000000", 1).applied, Contains("split-reduction"));
  EXPECT_THAT(sum("100000,64", 0).applied, Contains("split-reduction"));
  // The partial sums are not rounded to fp16.
  EXPECT_THAT(sum("2,1000000", 1).text, Not(testing::ContainsRegex("reducesum[^:]*: f16")));
}

TEST(Legalizing, PrecisionNarrowsOnlyTheOperandsOfFp32Products) {
  const auto product = [](std::string_view dtype, Precision precision) {
    return Legalize(Substitute("%x: $0[8,8]", dtype), "%y = matmul(%x, %x)",
                    {.precision = precision, .matmul_backend = MatMulBackend::kLibrary});
  };
  EXPECT_THAT(product("f32", Precision::kBf16).text,
              AllOf(HasSubstr("convert(%x) : bf16"), testing::ContainsRegex("matmul[^:]*: f32")));
  EXPECT_THAT(product("f32", Precision::kModel).applied, IsEmpty());
  EXPECT_THAT(product("f64", Precision::kFp16).applied, IsEmpty());
}

TEST(Legalizing, TheLibraryGetsOneBatchStrideAndAnAddendThatItTakes) {
  const auto product = [](std::string_view b, std::string_view addend) {
    return Legalize(Substitute("%a: f32[2,5,3,4], %b: f32[$0], %c: f32[$1]", b, addend),
                    "%y = matmul(%a, %b, %c)");
  };
  EXPECT_THAT(product("4,6", "6").applied, IsEmpty());
  EXPECT_THAT(product("2,5,4,6", "2,5,3,6").applied, IsEmpty());
  EXPECT_THAT(product("5,4,6", "6").applied, ElementsAre("expand-batch"));
  EXPECT_THAT(product("4,6", "3,1").applied, ElementsAre("fit-addend"));
}

TEST(BoundedSoftmax, NeedsNarrowBoundsOnBothSides) {
  const auto drops_maximum = [](std::string_view logits, std::string_view reader = "neg(%p)") {
    return !absl::StrContains(
        Simplify("%x: f32[8,40], %v: f32[40,8]",
                 Substitute(
                     R"(%low = constant() values=[-6] : f32[] %high = constant() values=[6] : f32[]
                   $0 %m = reducemax(%z) axes=[1] %d = sub(%z, %m) %e = exp(%d)
                   %s = reducesum(%e) axes=[1] %r = reciprocal(%s) %p = mul(%e, %r) %y = $1)",
                     logits, reader))
            .text,
        "reducemax");
  };
  EXPECT_TRUE(drops_maximum("%a = max(%x, %low) %z = min(%a, %high)"));
  EXPECT_TRUE(drops_maximum("%a = tanh(%x) %z = mul(%a, %high)"));
  EXPECT_FALSE(drops_maximum("%z = min(%x, %high)"));
  EXPECT_FALSE(drops_maximum("%z = relu(%x)"));
  EXPECT_FALSE(drops_maximum("%a = relu(%x) %b = min(%a, %high) %z = mul(%b, %high)"));
  EXPECT_FALSE(drops_maximum("%z = tanh(%x)", "matmul(%p, %v)"));
}

}  // namespace
}  // namespace opf
