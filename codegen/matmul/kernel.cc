#include "codegen/matmul/kernel.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/substitute.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/epilogue.h"
#include "codegen/matmul/epilogue_source.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/row/bounds.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

// Few rows are loaded as such. It is a power of two, so that kernels serve many sizes.
int RowsOfA(const GemmSchedule& gemm, const GemmTiling& tiling) {
  return static_cast<int>(std::clamp<int64_t>(PowerOfTwoAtLeast(gemm.problem.m), 8, tiling.rows));
}

std::string WindowsSource(const TensorMap& a, SizeArguments& sizes) {
  if (!a.windows) return "  const int window = 0;\n";
  const auto& [image, counts, taps, strides, dilations, pads] = *a.windows;
  const std::string line = sizes.Quotient("row", counts[1]);
  const std::string x = sizes.Remainder("row", counts[1]);
  const std::string picture = sizes.Quotient("line", counts[0]);
  const std::string y = sizes.Remainder("line", counts[0]);
  return absl::StrCat(
      absl::Substitute(R"(  const auto window = [&](u32 row, u32 k) -> WindowCorner {
    const u32 line = $0;
    return {int(k % $1), int($2 * $3) - $4, int($5 * $6) - $7, int($8),
)",
                       line, image[3], x, strides[1], pads[1], y, strides[0], pads[0], picture),
      absl::Substitute("            u16(k / $0 % $1 * $2), u16(k / $0 / $1 * $3)};\n  };\n",
                       image[3], taps[1], dilations[1], dilations[0]));
}

std::string_view OperandsOf(const GemmSchedule& gemm) {
  if (gemm.problem.form == GemmForm::kSplitTf32) return "Tf32Parts";
  if (gemm.problem.form == GemmForm::kFp8) return "E4m3";
  return gemm.problem.form == GemmForm::kSplitFp16 ? "Split"
                                                   : OperandsName(gemm.operands.maps[0].dtype);
}

std::string WgmmaOf(const GemmSchedule& gemm, const GemmTiling& tiling) {
  const DType dtype = gemm.operands.maps[0].dtype;
  if (gemm.problem.form == GemmForm::kSplitTf32) return RegisterWgmmaSource(dtype, tiling.columns);
  return WgmmaSource(gemm.problem.form == GemmForm::kFp8 ? DType::kF8E4M3 : dtype, tiling.columns);
}

std::string TileSource(const GemmSchedule& gemm, const GemmTiling& tiling, bool is_one_wave,
                       bool has_weights) {
  std::string source = absl::Substitute(
      R"(#include "matmul/$0.cuh"

struct Tile {
  static constexpr Operands kOperands = Operands::k$1;
  static constexpr int kRows = $2, kColumns = $3, kGroups = $4, kStages = $5, kSharedBytes = $6;
$7)",
      tiling.wgmma ? "hopper" : "portable", OperandsOf(gemm), tiling.rows, tiling.columns,
      tiling.groups, tiling.stages(), tiling.shared_bytes(), SubtileMembersSource(gemm));
  if (tiling.wgmma) {
    constexpr std::array kPairings = {"None", "Stacked", "SideBySide"};
    const int rows_at_once =
        tiling.rows * (tiling.pairing == GemmTiling::Pairing::kStacked ? 2 : 1);
    const int columns_at_once =
        tiling.columns * (tiling.pairing == GemmTiling::Pairing::kSideBySide ? 2 : 1);
    absl::SubstituteAndAppend(
        &source, R"(  static constexpr Pairing kPairing = Pairing::k$0;
  static constexpr int kRowsOfA = $1, kBoxes = $2;
  static constexpr bool kStreamsA = $7, kStreamsB = $3, kIsRagged = $4;
  using Result = $5;
$6)",
        kPairings[static_cast<int>(tiling.pairing)], RowsOfA(gemm, tiling), tiling.boxes,
        is_one_wave || (gemm.problem.m <= rows_at_once &&
                        gemm.operands.maps[1].matrices == gemm.problem.batch),
        gemm.problem.n % columns_at_once != 0, gemm.result ? gemm.result->dtype : DType::kF32,
        WgmmaOf(gemm, tiling),
        !gemm.operands.maps[0].windows &&
            (is_one_wave || (gemm.problem.n <= columns_at_once &&
                             gemm.operands.maps[0].matrices == gemm.problem.batch)));
    absl::SubstituteAndAppend(
        &source,
        "  static constexpr bool kIsLight = $0, kHasWeights = $1, kStagesResidual = $3;\n"
        "  static constexpr int kSumsPerResult = $2;\n  static constexpr bool kKeepsB = $4, "
        "kPromotes = $5;\n",
        tiling.is_light, has_weights, gemm.problem.accumulators_per_result, tiling.stages_residual,
        tiling.kept_steps > 0, gemm.problem.promotes());
  }
  return source + "};\n";
}

// The extent is the batch, or the rows of a single matmul.
std::string ProblemSource(const GemmSchedule& gemm, SizeArguments& sizes) {
  std::string source = absl::Substitute(
      "$0, $1, $2, $3, $4",
      gemm.problem.batch == 1 ? "1, int(extent)"
                              : absl::StrCat("int(extent), int(", sizes.Size(gemm.problem.m), ")"),
      gemm.problem.n, gemm.problem.steps(), gemm.operands.maps[0].matrices > 1,
      gemm.operands.maps[1].matrices > 1);
  if (gemm.problem.form == GemmForm::kSplitTf32) source += ", nullptr, nullptr";
  for (const int argument : gemm.operands.scalings) absl::StrAppend(&source, ", in", argument);
  if (const std::optional<int> argument = gemm.operands.matrices_of_b) {
    absl::SubstituteAndAppend(&source, ", nullptr, nullptr, nullptr, in$0, $1", *argument,
                              gemm.operands.maps[1].matrices - 1);
  }
  return source;
}

// An input with a row's or the result's size is taken to be read in the matmul's order.
std::string PrefetchSource(const Region& region, const GemmSchedule& gemm,
                           const GemmTiling& tiling) {
  const ScalarProgram& epilogue = gemm.epilogue;
  std::set<int64_t> read;
  for (Scalar scalar = 0; scalar < epilogue.size(); ++scalar) {
    if (epilogue[scalar].kind == Instruction::Kind::kLoad) read.insert(epilogue[scalar].number);
  }
  read.erase(std::ssize(region.inputs));
  if (gemm.residual && tiling.stages_residual) read.erase(*gemm.residual);
  std::string source = ",\n      [&](const Problem& problem, Corner corner) {\n";
  for (const int64_t input : read) {
    const int64_t elements = region.inputs[input]->type.elements();
    if (elements != gemm.problem.n && elements != gemm.sums->type.elements()) continue;
    absl::SubstituteAndAppend(&source, "        Prefetch$0<Tile>(in$1, problem, corner);\n",
                              elements == gemm.problem.n ? "Row" : "Tile", input);
  }
  return source + "      }, window";
}

// Adds the tensor maps and guards that the epilogue needs to `call`.
std::string BoxEpilogueSource(const GemmSchedule& gemm, const GemmTiling& tiling,
                              KernelWriter& writer, KernelCall& call) {
  const std::optional<int> staged = tiling.stages_residual ? gemm.residual : std::nullopt;
  const auto target = [&](int argument) {
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, argument});
    if (tiling.boxes == 0) return std::string("out0");
    TensorMap& map = call.tensor_maps.emplace_back(*gemm.result);
    map.argument = argument;
    // A residual has no gaps.
    if (argument == staged) map.matrix_stride = map.rows * (map.pitch = map.columns);
    return absl::StrCat("map", call.tensor_maps.size() - 1);
  };
  const std::string result = target(gemm.result->argument);
  return absl::Substitute(R"(  const BoxEpilogue epilogue{$0, $1,
      [&](const auto* own, const auto* staged, Index row, Index pair, bool in_range, auto give) {
$2  }};
)",
                          result, staged ? target(*staged) : result,
                          writer.Write(Watched(gemm, ScalarizePair(gemm, staged)), 4));
}

std::string TileVariant(const GemmSchedule& gemm, const GemmTiling& tiling) {
  constexpr std::array kForms = {
      "int8, ", "fp8, ", "", "tf32, ", "fp32 as 3 x fp16, ", "fp32 as 3 x tf32, "};
  return kForms[static_cast<int>(gemm.problem.form)] + tiling.ToString();
}

// Returns how the kernel's source names each.
std::vector<std::string> AddOperands(const GemmSchedule& gemm, const GemmTiling& tiling,
                                     KernelCall& call) {
  std::vector<std::string> operands;
  for (TensorMap map : gemm.operands.maps) {
    const bool is_a =
        operands.empty() || (gemm.problem.form == GemmForm::kSplitFp16 && operands.size() == 2);
    map.box_rows = is_a ? RowsOfA(gemm, tiling) : tiling.columns;
    map.rounds_to_tf32 = gemm.problem.form == GemmForm::kTf32;
    if (tiling.wgmma) call.tensor_maps.push_back(map);
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map.argument});
    operands.push_back(tiling.wgmma ? absl::StrCat("map", operands.size()) : MatrixSource(map));
  }
  return operands;
}

KernelCall GemmKernel(const Region& region, const GemmSchedule& gemm, const GemmTiling& tiling,
                      const PassOptions& options) {
  const int64_t tiles = CountTiles(gemm.problem, tiling);
  const int at_once = tiling.is_light ? 2 : 1;
  const int64_t resident =
      int64_t{options.device.multiprocessors} * at_once / tiling.cluster() * tiling.cluster();
  KernelCall call{.variant = TileVariant(gemm, tiling),
                  .extent = gemm.problem.batch == 1 ? gemm.problem.m : gemm.problem.batch,
                  .blocks = tiling.wgmma ? std::min(tiles, resident) : tiles,
                  .threads = tiling.threads(),
                  .cluster = tiling.cluster(),
                  // setmaxnreg takes effect only where the bounds name the number of blocks.
                  .resident_blocks = tiling.wgmma ? at_once : 0,
                  .shared_bytes = tiling.shared_bytes(),
                  .is_one_light_wave = tiling.is_light && tiles <= options.device.multiprocessors,
                  .tf32 = gemm.problem.form == GemmForm::kTf32,
                  .splits_fp32 = gemm.problem.is_split()};
  const std::vector<std::string> operands = AddOperands(gemm, tiling, call);
  if (tiling.wgmma && gemm.problem.batch == 1 && RowsOfA(gemm, tiling) < tiling.rows)
    call.guards.push_back({Guard::Kind::kExtentAtMost, RowsOfA(gemm, tiling)});
  KernelWriter writer(region, options, gemm.sums, gemm.accumulators);
  if (tiling.wgmma) writer.LeaveWaitToBody();
  const BoundSource bound =
      gemm.bound ? WriteBound(*gemm.bound, 1, call, writer.sizes()) : BoundSource{};
  std::string body = bound.start + TransformSource(gemm, writer);
  if (gemm.result && (tiling.boxes > 0 || (tiling.is_light && region.spacings.empty()))) {
    body += BoxEpilogueSource(gemm, tiling, writer, call);
  } else {
    body += SubtileEpilogueSource(gemm, writer);
  }
  if (tiling.wgmma) body += WindowsSource(gemm.operands.maps[0], writer.sizes());
  absl::SubstituteAndAppend(&body, R"(  $0Gemm<Tile>::Run(
      {$1},
      {$2, $3},
      {$4, $5}, transform, epilogue$6);
)",
                            tiling.wgmma ? "Hopper" : "Portable",
                            ProblemSource(gemm, writer.sizes()), operands[0], operands[1],
                            operands.end()[-2], operands.back(),
                            tiling.wgmma ? PrefetchSource(region, gemm, tiling) : "");
  return writer.Finish(std::move(call), EmitterKind::kGemm, body + bound.end,
                       (gemm.bound ? "#include \"row/partials.cuh\"\n" : "") +
                           TileSource(gemm, tiling, tiles <= resident,
                                      region.IsWeight(gemm.operands.maps[1].argument) &&
                                          !gemm.operands.matrices_of_b),
                       bound.finisher);
}

}  // namespace

std::vector<KernelCall> EmitGemm(const Region& region, const GemmSchedule& schedule,
                                 const PassOptions& options) {
  if (schedule.problem.is_packed()) return EmitPackedGemm(region, schedule, options);
  const DeviceDescription& device = options.device;
  std::vector<GemmTiling> tilings = ChooseGemmTilings(schedule.problem, options);
  // Kernels with little work differ little, and a model has many to compile.
  const double work_us =
      GemmRooflineUs(schedule.problem, device.MemoryUs(schedule.cost.bytes), device);
  const size_t most = !options.tunes || work_us < 1 ? 1 : work_us < 13 ? 3 : 6;
  tilings.resize(std::min(tilings.size(), most));
  std::vector<KernelCall> candidates;
  candidates.reserve(tilings.size());
  for (const GemmTiling& tiling : tilings)
    candidates.push_back(GemmKernel(region, schedule, tiling, options));
  return candidates;
}

}  // namespace opf
