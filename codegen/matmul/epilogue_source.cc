#include "codegen/matmul/epilogue_source.h"

#include <ranges>

#include "absl/strings/substitute.h"
#include "codegen/matmul/epilogue.h"

namespace opf {

std::string SubtileMembersSource(const GemmSchedule& gemm) {
  return absl::Substitute(
      "  static constexpr int kSubtile = $0, kLanes = $1, kTransformWidth = $2;\n", gemm.subtile,
      gemm.lanes, gemm.transform_width);
}

std::string TransformSource(const GemmSchedule& gemm, KernelWriter& writer) {
  if (gemm.transform_width == 0) return "  const int transform = 0;\n";
  std::string source = R"(  const auto transform = [&](f32* own, Index row, Index run, Index quad) {
    const auto give = [&](auto... values) { Assign(own, values...); };
)";
  for (const auto& [first_run, program] : ScalarizeTransforms(gemm) | std::views::reverse) {
    absl::SubstituteAndAppend(&source,
                              "    if (run >= $0) {\n      run -= $0;\n$1      return;\n    }\n",
                              first_run, writer.Write(program, 6));
  }
  return source + "  };\n";
}

ScalarProgram Watched(const GemmSchedule& gemm, ScalarProgram program) {
  // What threads beyond the result make up only loosens a bound on magnitudes.
  const char* const call = gemm.bound == Op::kExtremes ? "if (in_range) bound" : "bound";
  for (Scalar scalar = 0, size = program.size(); gemm.bound && scalar < size; ++scalar) {
    if (const Instruction result = program[scalar]; result.is_result())
      program.HandOver(call, DType::kF32, {result.operands.begin(), result.operands.end()});
  }
  return program;
}

// It reads the sums at their positions in the whole matmul.
std::string SubtileEpilogueSource(const GemmSchedule& gemm, KernelWriter& writer) {
  return absl::Substitute(
      R"(  const auto epilogue = [&](const Sum<Tile>* sums, Index row, Index subtile, Index lane, bool in_range) {
    using Rows = RowLayout<Tile::kLanes, 1, 1, false>;
    const Sum<Tile>* in$0 = sums - (row * $1 + subtile * Tile::kSubtile);
$2  };
)",
      gemm.region.inputs.size(), gemm.problem.n, writer.Write(Watched(gemm, gemm.epilogue), 4));
}

}  // namespace opf
