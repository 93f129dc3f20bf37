#include "codegen/matmul/prologue.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/substitute.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/scalar/scalarize.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// A planar image has a depth of 1.
std::string WindowsSource(const TensorMap::Windows& windows, SizeArguments& sizes) {
  std::string source = "[&](u32 row, u32 k) -> WindowCorner {\n";
  std::string rest = "row";
  int64_t tap_elements = windows.image.back();
  std::array<std::string, 3> starts = {"0", "0", "0"};
  std::array<std::string, 3> taps = starts;
  for (size_t own = 0, axis = windows.taps.size(); axis-- > 0; ++own) {
    starts[own] = absl::Substitute("int($0 * $1) - $2", sizes.Remainder(rest, windows.counts[axis]),
                                   windows.strides[axis], windows.pads[axis]);
    taps[own] = absl::Substitute("u16(k / $0 % $1 * $2)", tap_elements, windows.taps[axis],
                                 windows.dilations[axis]);
    tap_elements *= windows.taps[axis];
    const std::string outer = sizes.Quotient(rest, windows.counts[axis]);
    rest = absl::StrCat("outer", own);
    absl::SubstituteAndAppend(&source, "    const u32 $0 = $1;\n", rest, outer);
  }
  return absl::Substitute(
      "$0    return {int(k % $1), $2, $3, $4, int($5),\n            $6, $7, $8};\n  }", source,
      windows.image.back(), starts[0], starts[1], starts[2], rest, taps[0], taps[1], taps[2]);
}

std::string PlaceSource(const GemmOperands& operands, size_t side, KernelWriter& writer) {
  if (!operands.is_scattered[side]) return "0";
  const TensorMap& map = operands.maps[side];
  ScalarProgram program;
  const Index first =
      program.Variable("matrix", map.matrices, Varies::kWithExtent) * (map.rows * map.columns);
  program.HandOver("give", DType::kI64,
                   {program.FromIndex(program.ApplyInTurn(operands.views[side], first))});
  return absl::StrCat("[&](Index matrix, auto give) {\n", writer.Write(program, 4), "  }");
}

std::string NormSource(const GemmSchedule& gemm) {
  const GemmOperands& operands = gemm.operands;
  if (operands.statistics == nullptr) return "0";
  const auto input = [](std::optional<int> argument) {
    return argument ? absl::StrCat("in", *argument) : "nullptr";
  };
  return absl::StrFormat(
      "\n      RowNorm{%s,\n              %s, %af, %s, %s, %s}", MatrixSource(operands.maps[0]),
      MatrixSource(operands.maps[1]), static_cast<float>(operands.statistics->norm().epsilon),
      input(operands.totals),
      gemm.stores_statistics ? absl::StrCat("out", gemm.region.outputs.size()) : "nullptr",
      input(operands.run_sums));
}

std::string ChainMapsSource(const GemmOperands& operands, KernelCall& call) {
  if (!operands.residual_of_a && !operands.stored_a) return "0";
  const auto add = [&](const std::optional<TensorMap>& map) {
    // Any map stands in for one that is not used.
    if (!map) return size_t{0};
    call.tensor_maps.push_back(*map);
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map->argument});
    return call.tensor_maps.size() - 1;
  };
  const size_t residual = add(operands.residual_of_a);
  return absl::Substitute("ChainMaps{map$0, map$1}", residual, add(operands.stored_a));
}

// Whether all in front of A is elementwise work, which only the GEMM needs. Other kernels may read
// A itself if it is stored.
bool IsPlainWork(const Region& region, const Node& gemm, const GemmOperands& operands) {
  const auto is_inside = [&](const Node* node) {
    return std::ranges::count(region.nodes, node) > 0;
  };
  Walked work = WalkProducers(gemm.operands[0], INT32_MAX, [&](const Node& node) {
    if (&node == operands.inner || !is_inside(&node)) return Visit::kStop;
    return IsElementwise(node.op) || IsView(node.op) ? Visit::kFollow : Visit::kFound;
  });
  std::vector<const Node*> nodes(work.followed.begin(), work.followed.end());
  if (operands.inner != nullptr) nodes.push_back(operands.inner);
  const Value* stored = operands.stored_a ? region.outputs.back() : nullptr;
  return work.found == nullptr && std::ranges::all_of(nodes, [&](const Node* node) {
           return std::ranges::all_of(node->result()->users, [&](const Node* user) {
             return user == &gemm || std::ranges::count(nodes, user) > 0 ||
                    (node->result() == stored && !is_inside(user));
           });
         });
}

}  // namespace

ScalarProgram ScalarizePrologue(const Region& region, const Node& gemm,
                                const GemmOperands& operands) {
  // Anything else that it reads must stay in L1, as factors for channels or for images do.
  constexpr int64_t kLeastReuse = 16;
  const Value* a = gemm.operands[0];
  const int64_t depth = a->shape()[2].constant();
  const Value* source = operands.inner != nullptr ? operands.inner->result()
                                                  : region.inputs[operands.maps[0].argument];
  ScalarProgram program;
  if (!IsPlainWork(region, gemm, operands)) {
    program.Refuse(Refusal::Kind::kOperand, GemmReadsFromMemory().reason);
    return program;
  }
  const Index first =
      program.Variable("row", a->type.elements() / depth, Varies::kWithExtent) * depth +
      program.Variable("pair", depth / 2, Varies::kWithinBlock) * 2;
  const Index own =
      operands.inner != nullptr ? first : program.ApplyInTurn(operands.views[0], first);
  const auto read = [&](size_t which, const Index& position) {
    const std::optional<Scalar> held = ReadPair({own, own + 1}, position, source->dtype(), program);
    if (!held) return program.Refuse(Refusal::Kind::kOperand, GemmReadsFromMemory().reason);
    return which == 0 ? *held : program.Held("residual", position == own ? 0 : 1);
  };
  OnChip on_chip{.staged = {source}, .read_staged = read};
  if (operands.residual_of_a)
    on_chip.staged.push_back(region.inputs[operands.residual_of_a->argument]);
  program.HandOver("give", a->dtype(),
                   ScalarizeValues(region, {{a, first}, {a, first + 1}}, program, on_chip));
  bool suits = true;
  for (Scalar scalar = 0; scalar < program.size(); ++scalar) {
    const Instruction& load = program[scalar];
    suits &= load.kind != Instruction::Kind::kLoad ||
             region.inputs[load.number]->type.elements() * kLeastReuse <= a->type.elements();
  }
  if (!suits) program.Refuse(Refusal::Kind::kOperand, GemmReadsFromMemory().reason);
  return program;
}

std::string OperandCodeSource(const Region& region, const GemmSchedule& gemm, bool has_patches,
                              KernelWriter& writer, KernelCall& call) {
  const GemmOperands& operands = gemm.operands;
  const std::optional<TensorMap::Windows>& windows = operands.maps[0].windows;
  std::string source = "  const OperandCode code{";
  source += windows && !has_patches ? WindowsSource(*windows, writer.sizes()) : "0";
  source +=
      operands.is_a_computed
          ? absl::StrCat(
                ", [&](f32 first, f32 second, const f32* residual, Index row, Index pair, auto "
                "give) {\n",
                writer.Write(ScalarizePrologue(region, *gemm.accumulators->producer, operands), 4),
                "  }")
          : ", 0";
  for (const size_t side : {0, 1})
    absl::StrAppend(&source, ", ", PlaceSource(operands, side, writer));
  return absl::StrCat(source, ", ", NormSource(gemm), ", ", ChainMapsSource(operands, call),
                      "};\n");
}

}  // namespace opf
