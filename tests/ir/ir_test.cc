// Symbolic sizes, the text form, the verifier and .npy files.
#include "engine/pipelines.h"
#include "frontend/tensors/npy.h"
#include "harness/expect_error.h"
#include "harness/random_graph.h"
#include "harness/scratch_folder.h"
#include "ir/graph/text.h"
#include "ir/graph/verifier.h"
#include "passes/rewrite/simplify.h"
#include "support/pending_file.h"

namespace opf {
namespace {

using testing::ElementsAre;

const Dim kN = Dim::Symbol("n");
const Dim kM = Dim::Symbol("m");

TEST(Dims, EqualPolynomialsAreEqual) {
  EXPECT_EQ((kN + 1) * (kN - 1), kN * kN - 1);
  EXPECT_EQ(kN * kM * 2, kM * (kN + kN));
  EXPECT_EQ((kN + 3 - kN).constant(), 3);
  EXPECT_NE(kN, kM);
  EXPECT_EQ((kN * kM * 12 - 1).ToString(), "12*m*n-1");
}

TEST(Dims, DivisionCancelsOnlyWhereItIsExact) {
  EXPECT_EQ(FloorDiv(kN * kM * 12, kM * 4), kN * 3);
  EXPECT_EQ(FloorDiv(kN * 4 + 7, 2), kN * 2 + 3);
  EXPECT_EQ(FloorDiv(kN * 4 - 1, 2), kN * 2 - 1);
  EXPECT_EQ(FloorDiv(Dim(-7), Dim(2)), -4);
  EXPECT_NE(FloorDiv(kN, 2) * 2, kN);
  EXPECT_EQ(FloorDiv(kN + 1, 2).ToString(), "div(n+1,2)");
}

TEST(Dims, MinAndMaxKnowThatSizesAreNotNegative) {
  EXPECT_EQ(Min(kN, kN + kM), kN);
  EXPECT_EQ(Max(kN, 0), kN);
  EXPECT_EQ(Min(kN, kM), Min(kM, kN));
  EXPECT_NE(Min(kN, 1), 1);
  EXPECT_FALSE((kN - 1).IsNonNegative());
}

TEST(Dims, FailuresNameTheSize) {
  EXPECT_ERROR((kN * 2).constant(), "'2*n' is not known");
  EXPECT_ERROR(FloorDiv(kN, 0), "divided by zero");
  EXPECT_ERROR(kN * INT64_MAX * 2, "too large");
}

TEST(Text, PrintsWhatItParsed) {
  const std::string text = R"(graph(%x: f32[2*n+1,div(m,2)], %i: i64[]) {
  %c = constant() values=[-inf,0.1,1e+30] : f32[3]
  %big = constant() values=[18446744073709551615] : u64[]
  %p = matmul(%x, %x) alpha=0.5 transpose_b : f32[2*n+1,2*n+1]
  %s = slice(%c) starts=[2] steps=[-2] : f32[2]
  %a, %b = composite(%s) "a \"loop\"" : f32[2], bool[2] graph(%s: f32[2]) {
    %e = exp(%s) : f32[2]
    %n = isnan(%e) : bool[2]
    return %e, %n
  }
  return %p, %big, %a, %b
}
)";
  EXPECT_EQ(ToText(ParseGraph(text)), text);
}

TEST(Text, CompiledGraphsSurviveARoundTrip) {
  for (int seed = 0; seed < 20; ++seed) {
    const std::string text =
        ToText(Compile(ParseGraph(RandomGraph(seed)), {}, DescribeTarget("h100")).graph);
    const Graph parsed = ParseGraph(text);
    Verify(parsed);
    EXPECT_EQ(ToText(parsed), text);
  }
}

TEST(Text, MistakesAreErrors) {
  const auto parse = [](const std::string& line) {
    ParseGraph("graph(%x: f32[2,3], %i: i64[2]) { " + line + " return %y }");
  };
  EXPECT_ERROR(parse("%y = exp(%z)"), "%z is not defined");
  EXPECT_ERROR(parse("%y = frobnicate(%x)"), "no op 'frobnicate'");
  EXPECT_ERROR(parse("%y = exp(%x"), "expected ')'");
  EXPECT_ERROR(parse("%y = exp(%i)"), "Exp does not take i64");
  EXPECT_ERROR(parse("%y = matmul(%x, %x)"), "cannot multiply [2,3] by [2,3]");
  EXPECT_ERROR(parse("%y = reshape(%x) : f32[5]"), "cannot reshape");
  EXPECT_ERROR(parse("%y = transpose(%x) order=[0,0]"), "do not fit");
  EXPECT_ERROR(parse("%y = slice(%i) starts=[1] steps=[1] : i64[2]"), "reads index 2");
  EXPECT_ERROR(parse("%y = constant() values=[1,2] : f32[3]"), "one value each");
}

class Verifier : public testing::Test {
 protected:
  Graph graph =
      ParseGraph("graph(%x: f32[4], %h: f16[4]) { %a = exp(%x) %b = add(%a, %x) return %b }");
  Node& add = *graph.outputs()[0]->producer;
  Node& exp = *add.operands[0]->producer;
};

TEST_F(Verifier, AcceptsAWellFormedGraph) { EXPECT_NO_THROW(Verify(graph)); }

TEST_F(Verifier, NamesAnOperandOfTheWrongType) {
  Graph::SetOperand(add, 0, graph.inputs()[1]);
  EXPECT_ERROR(Verify(graph), "node 'b' (Add): operand 0 is f16[4], expected f32");
}

TEST_F(Verifier, NamesAResultOfTheWrongType) {
  add.result()->type.shape = {5};
  EXPECT_ERROR(Verify(graph), "the result is f32[5], expected f32[4]");
}

TEST_F(Verifier, FindsACycle) {
  Graph::SetOperand(exp, 0, add.result());
  EXPECT_ERROR(Verify(graph), "node 'a' (Exp): operand 0 is not defined before it");
}

TEST_F(Verifier, FindsAStaleListOfUses) {
  add.operands[1] = exp.result();
  EXPECT_ERROR(Verify(graph), " uses and has ");
}

TEST_F(Verifier, ChecksABodyAgainstItsNode) {
  graph = ParseGraph(R"(graph(%x: f32[4]) {
    %y = fusion(%x) : f32[4] graph(%x: f32[4]) { %n = isnan(%x) return %n } return %y })");
  EXPECT_ERROR(Verify(graph), "result 0 is f32[4], expected bool[4]");
}

TEST_F(Verifier, ThePipelineNamesThePassAtFault) {
  const Pass breaker{"breaker", [&](Graph&, PassContext&) { add.result()->type.shape = {}; }};
  PassContext context;
  EXPECT_ERROR(RunPasses({SimplifyPass(), breaker}, graph, context), "after pass 'breaker'");
}

class Npy : public testing::Test {
 protected:
  Tensor Read(std::string_view descr, std::string_view fortran, std::string_view shape,
              std::string_view data) {
    const std::string header = absl::StrCat("{'descr': '", descr, "', 'fortran_order': ", fortran,
                                            ", 'shape': ", shape, ", }\n");
    const std::string preamble = {1, 0, static_cast<char>(header.size()), 0};
    WriteFile(path, absl::StrCat("\x93NUMPY", preamble, header, data));
    return ReadNpy(path);
  }

  ScratchFolder folder;
  std::string path = folder / "tensor.npy";
};

TEST_F(Npy, ReadsWhatItWrote) {
  for (const DType dtype : {DType::kF16, DType::kF64, DType::kI8, DType::kU64, DType::kBool}) {
    for (const Ints& sizes : {Ints{}, Ints{3}, Ints{2, 0}, Ints{2, 1, 3}}) {
      const Tensor tensor = Tensor::Of(dtype, sizes, Range(0, Product(sizes)));
      PendingFile file(path);
      WriteNpy(tensor, file);
      file.Commit();
      EXPECT_EQ(ReadNpy(path).type(), tensor.type());
      EXPECT_EQ(ReadNpy(path).view(), tensor.view());
    }
  }
}

TEST_F(Npy, ReadsFortranOrder) {
  const Tensor tensor = Read("|u1", "True", "(2, 3)", "\1\4\2\5\3\6");
  EXPECT_THAT(tensor.sizes(), ElementsAre(2, 3));
  EXPECT_THAT(tensor.ToVector<int64_t>(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(Npy, ReadsBothByteOrders) {
  EXPECT_THAT(Read(">i2", "False", "(2,)", "\1\2\3\4").ToVector<int64_t>(),
              ElementsAre(0x102, 0x304));
  EXPECT_THAT(Read("<i2", "False", "(2,)", "\1\2\3\4").ToVector<int64_t>(),
              ElementsAre(0x201, 0x403));
}

TEST_F(Npy, BadFilesAreErrors) {
  EXPECT_ERROR(Read("<f4", "False", "(2,)", "1234567"), "truncated: 7 bytes");
  EXPECT_ERROR(Read("<c8", "False", "(1,)", "12345678"), "not a plain number");
  EXPECT_ERROR(Read("|O", "False", "(1,)", "12345678"), "not a plain number");
  EXPECT_ERROR(Read("<f4", "False", "(-1,)", "1234"), "its shape holds '-1'");
  EXPECT_ERROR(Read("<f4", "False", "(4611686018427387904, 4)", "1234"), "too large");
  std::filesystem::resize_file(path, 20);
  EXPECT_ERROR(ReadNpy(path), "header is truncated");
  WriteFile(path, "a text that is no array");
  EXPECT_ERROR(ReadNpy(path), "not a .npy file");
}

}  // namespace
}  // namespace opf
