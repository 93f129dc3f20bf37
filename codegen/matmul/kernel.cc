#include "codegen/matmul/kernel.h"

#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/matmul/cost.h"
#include "codegen/matmul/epilogue.h"
#include "codegen/matmul/epilogue_source.h"
#include "codegen/matmul/prologue.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/row/bounds.h"
#include "codegen/scalar/kernel_writer.h"

namespace opf {
namespace {

// Few rows are loaded as such. It is a power of two, so that kernels serve many sizes.
int RowsOfA(const GemmSchedule& gemm, const GemmTiling& tiling) {
  if (tiling.patch || tiling.inner_steps > 0) return 64 * tiling.inner_steps;
  return static_cast<int>(std::clamp<int64_t>(PowerOfTwoAtLeast(gemm.problem.m), 8, tiling.rows));
}

std::string_view OperandsOf(const GemmSchedule& gemm) {
  if (gemm.problem.form == GemmForm::kSplitTf32) return "Tf32Parts";
  if (gemm.problem.form == GemmForm::kFp8) return "E4m3";
  return gemm.problem.form == GemmForm::kSplitFp16 ? "Split"
                                                   : OperandsName(gemm.operands.maps[0].dtype);
}

std::string WgmmaOf(const GemmSchedule& gemm, const GemmTiling& tiling) {
  const DType dtype = gemm.operands.maps[0].dtype;
  if (gemm.problem.form == GemmForm::kSplitTf32 || gemm.operands.is_a_computed)
    return RegisterWgmmaSource(dtype, tiling.columns);
  return WgmmaSource(gemm.problem.form == GemmForm::kFp8 ? DType::kF8E4M3 : dtype, tiling.columns);
}

// A planar image has a depth of 1.
Ints WithDepth(Ints sizes, int64_t depth) {
  sizes.insert(sizes.begin(), 3 - sizes.size(), depth);
  return sizes;
}

std::string PartOriginSource(const GemmSchedule& gemm) {
  const attr::Parts& parts = *gemm.operands.parts;
  std::vector<std::string> shifts;
  for (const int64_t late : WithDepth(parts.late, 0))
    shifts.push_back(late == 0 ? "0" : absl::Substitute("int($0U >> part & 1)", late));
  return absl::Substitute(
      "  static PartOrigin OriginOf(u32 column) {\n    const int part = column / $0;\n"
      "    return {part * $1, {$2}};\n  }\n",
      gemm.problem.part_columns, parts.groups > 1 ? gemm.operands.maps[0].windows->image.back() : 0,
      absl::StrJoin(shifts, ", "));
}

// What only some kinds of A need.
std::string OperandMembersSource(const GemmSchedule& gemm, const GemmTiling& tiling) {
  const TensorMap& a = gemm.operands.maps[0];
  std::string source = absl::Substitute(
      "  static constexpr int kPatchStages = $0;\n  static constexpr bool kHasDepth = $1;\n",
      tiling.patch ? tiling.patch->stages : 1, a.windows && a.windows->taps.size() == 3);
  if (gemm.operands.parts != nullptr) source += PartOriginSource(gemm);
  if (const Node* statistics = gemm.operands.statistics) {
    absl::SubstituteAndAppend(
        &source, "  static constexpr bool kCenters = $0;\n  static constexpr int kRuns = $1;\n",
        statistics->norm().centers,
        gemm.problem.has_run_sums ? statistics->operands[1]->shape()[1].constant() : 0);
  }
  if (gemm.operands.is_a_computed || gemm.operands.statistics != nullptr) {
    absl::SubstituteAndAppend(&source,
                              "  using Operand = $0;\n  static constexpr int kDepth = $1;\n",
                              a.dtype, gemm.problem.k);
  }
  absl::SubstituteAndAppend(&source, "  static constexpr int kSlices = $0, kSliceSteps = $1;\n",
                            tiling.slices, CountSliceSteps(gemm.problem, tiling));
  if (tiling.inner_steps > 0) {
    absl::SubstituteAndAppend(
        &source, "  static constexpr int kInnerDepth = $0, kPatchBytes = $1;\n$2",
        gemm.problem.inner_depth, kStepBytes * tiling.inner_steps * tiling.rows,
        WgmmaSource(a.dtype, 64));
  }
  if (tiling.chain_boxes > 0) {
    absl::SubstituteAndAppend(&source,
                              "  static constexpr int kChainBoxes = $0;\n  static constexpr bool "
                              "kLoadsResidualOfA = $1, kStoresA = $2;\n",
                              tiling.chain_boxes, gemm.operands.residual_of_a.has_value(),
                              gemm.operands.stored_a.has_value());
  }
  if (!tiling.patch) return source;
  const auto list = [](const Ints& sizes, int64_t depth) {
    return absl::StrJoin(WithDepth(sizes, depth), ", ");
  };
  absl::SubstituteAndAppend(
      &source,
      R"(  static constexpr int kCellsDown = $0, kCellsAcross = $1, kPatchHeight = $2, kPatchWidth = $3;
  static constexpr int kPatchBytes = $4, kChannels = $5;
  static constexpr Extents kTaps = {$6}, kDilations = {$7}, kPads = {$8};
)",
      tiling.patch->cells_down, tiling.patch->cells_across, tiling.patch->height,
      tiling.patch->width, tiling.patch->bytes, a.windows->image.back(), list(a.windows->taps, 1),
      list(a.windows->dilations, 1), list(a.windows->pads, 0));
  return source;
}

std::string TileSource(const GemmSchedule& gemm, const GemmTiling& tiling, bool is_one_wave,
                       bool has_weights, bool watches_results) {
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
        is_one_wave || (gemm.problem.m <= rows_at_once && !gemm.operands.is_scattered[1] &&
                        gemm.operands.maps[1].matrices == gemm.problem.batch),
        gemm.problem.n % columns_at_once != 0,
        gemm.results.empty() ? DType::kF32 : gemm.results[0].dtype, WgmmaOf(gemm, tiling),
        !gemm.operands.maps[0].windows &&
            (is_one_wave || (gemm.problem.n <= columns_at_once &&
                             gemm.operands.maps[0].matrices == gemm.problem.batch)));
    absl::SubstituteAndAppend(
        &source,
        R"(  static constexpr bool kIsLight = $0, kHasWeights = $1, kStagesResidual = $3;
  static constexpr int kSumsPerResult = $2, kTurns = $6;
  static constexpr bool kKeepsB = $4, kPromotes = $5;
)",
        tiling.is_light, has_weights, gemm.problem.accumulators_per_result, tiling.stages_residual,
        tiling.kept_steps > 0, gemm.problem.promotes(), tiling.turns());
    absl::SubstituteAndAppend(
        &source,
        R"(  static constexpr int kResults = $0;
  static constexpr bool kClearsSpareRows = $1;
  static constexpr int kLeftMoments = $3, kLeftRun = $4;
$2)",
        gemm.results.size(), watches_results && RowsOfA(gemm, tiling) < tiling.rows,
        OperandMembersSource(gemm, tiling), gemm.problem.left_moments, gemm.problem.left_run);
  }
  return source + "};\n";
}

std::string PatchProblemSource(const GemmSchedule& gemm, const GemmTiling& tiling,
                               SizeArguments& sizes) {
  const PatchProblem& patches = *gemm.problem.patches;
  Ints image = WithDepth(gemm.operands.maps[0].windows->counts, 1);
  image.push_back(CeilDiv(patches.height, tiling.patch->cells_down));
  image.push_back(CeilDiv(patches.width, tiling.patch->cells_across));
  std::vector<std::string> numbers;
  numbers.reserve(image.size());
  for (const int64_t size : image) numbers.push_back(absl::StrCat("u32(", sizes.Size(size), ")"));
  if (gemm.operands.maps[0].windows->counts.size() == 2) numbers[0] = "1";
  return absl::Substitute(
      ".batch = int($0 * $1 * $2), .m = $3, .n = $4, .steps = $5, .image = {$6}",
      sizes.Quotient("extent", patches.height * patches.width), numbers[3], numbers[4], tiling.rows,
      gemm.problem.n, CountSteps(gemm.problem, tiling), absl::StrJoin(numbers, ", "));
}

// The extent is the batch, or the rows of a single matmul.
std::string ProblemSource(const GemmSchedule& gemm, const GemmTiling& tiling,
                          SizeArguments& sizes) {
  if (tiling.patch) return PatchProblemSource(gemm, tiling, sizes);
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
    const std::optional<int64_t> pitch = PitchOfRows(region.input_spacings, input, gemm.problem.n);
    if (elements == gemm.problem.n) {
      absl::SubstituteAndAppend(&source, "        PrefetchRow<Tile>(in$0, problem, corner);\n",
                                input);
    } else if (const int64_t rows = gemm.problem.batch * gemm.problem.m;
               elements == 1 || elements == rows || elements == 2 * rows) {
      absl::SubstituteAndAppend(&source,
                                "        PrefetchColumn<Tile>(in$0, $1, problem, corner);\n", input,
                                elements == 1 ? 0 : elements / rows);
    } else if (elements == gemm.sums->type.elements() && pitch) {
      absl::SubstituteAndAppend(&source, "        PrefetchTile<Tile>(in$0, $1, problem, corner);\n",
                                input, *pitch);
    }
  }
  return source + "      }, code";
}

// Adds the tensor maps and guards that the epilogue needs to `call`.
std::string BoxEpilogueSource(const GemmSchedule& gemm, const GemmTiling& tiling,
                              KernelWriter& writer, KernelCall& call) {
  const std::optional<int> staged = tiling.stages_residual ? gemm.residual : std::nullopt;
  const TensorMap& first = gemm.results[0];
  const auto add_map = [&](int argument, int64_t pitch) {
    TensorMap& map = call.tensor_maps.emplace_back(first);
    map.argument = argument;
    map.matrix_stride = map.rows * (map.pitch = pitch);
    return absl::StrCat("map", call.tensor_maps.size() - 1);
  };
  // Any map stands in for one that is not used.
  const std::string result = tiling.boxes > 0 ? add_map(first.argument, first.pitch) : "map0";
  std::string residual = result;
  if (staged) {
    residual = add_map(*staged, *PitchOfRows(gemm.region.input_spacings, *staged, first.columns));
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, *staged});
  }
  std::vector<std::string> matrices;
  for (const TensorMap& map : gemm.results) {
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map.argument});
    matrices.push_back(absl::Substitute(
        "ResultMatrix<Tile::Result>{out$0, $1}", matrices.size(),
        map.pitch == map.columns ? absl::StrCat(map.pitch) : writer.sizes().Size(map.pitch)));
  }
  const std::string run_sums =
      gemm.problem.left_moments == 0
          ? ""
          : "out1, " + writer.sizes().Size(gemm.problem.batch * gemm.problem.m);
  return absl::Substitute(R"(  const BoxEpilogue epilogue{$0, $1,
      $2, $3, ResultMatrix<f32>{$5},
      [&](const auto* own, const auto* staged, Index row, Index pair, bool in_range, auto give) {
$4  }};
)",
                          result, residual, matrices.front(), matrices.back(),
                          writer.Write(Watched(gemm, ScalarizePair(gemm, staged)), 4), run_sums);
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
    if (tiling.inner_steps > 0 && operands.size() != 1) map.box_rows = is_a ? tiling.rows : 64;
    if (is_a && gemm.operands.parts != nullptr)
      map.windows->image.back() *= gemm.operands.parts->groups;
    if (is_a && tiling.patch) map.windows->patch = {tiling.patch->height, tiling.patch->width};
    if (operands.size() < 2 && gemm.operands.is_scattered[operands.size()]) {
      map.offset = 0;
      map.matrices = gemm.region.inputs[map.argument]->type.bytes() / kTileAlignment;
      map.matrix_stride = kTileAlignment / ByteWidth(map.dtype);
    }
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
  const int64_t resident = CountResidentBlocks(gemm.problem, tiling, at_once, options.device);
  KernelCall call{.variant = TileVariant(gemm, tiling),
                  .extent = gemm.problem.batch == 1 ? gemm.problem.m : gemm.problem.batch,
                  .blocks = tiling.wgmma ? std::min(tiles, resident) : tiles,
                  .threads = tiling.threads(),
                  .cluster = tiling.cluster(),
                  // setmaxnreg takes effect only where the bounds name the number of blocks.
                  .resident_blocks = tiling.wgmma ? at_once : 0,
                  .shared_bytes = tiling.shared_bytes(),
                  .is_one_light_wave = tiling.is_light && tiling.slices == 1 &&
                                       tiles <= options.device.multiprocessors,
                  .is_reversible = true,
                  .tf32 = gemm.problem.form == GemmForm::kTf32,
                  .splits_fp32 = gemm.problem.is_split()};
  const std::vector<std::string> operands = AddOperands(gemm, tiling, call);
  if (tiling.wgmma && gemm.problem.batch == 1 && !tiling.patch && tiling.inner_steps == 0 &&
      RowsOfA(gemm, tiling) < tiling.rows)
    call.guards.push_back({Guard::Kind::kExtentAtMost, RowsOfA(gemm, tiling)});
  KernelWriter writer(region, options, gemm.sums, gemm.accumulators);
  if (tiling.wgmma) writer.LeaveWaitToBody();
  const BoundSource bound =
      gemm.bound ? WriteBound(*gemm.bound, 1, call, writer.sizes()) : BoundSource{};
  std::string body = bound.start + TransformSource(gemm, writer);
  if (!tiling.has_pieces) {
    body += BoxEpilogueSource(gemm, tiling, writer, call);
  } else {
    body += SubtileEpilogueSource(gemm, writer);
  }
  if (tiling.wgmma) body += OperandCodeSource(region, gemm, tiling.patch.has_value(), writer, call);
  absl::SubstituteAndAppend(&body, R"(  Problem whole = {$1};
  whole.is_backward = is_backward;
  $0Gemm<Tile>::Run(
      whole,
      {$2, $3},
      {$4, $5}, transform, epilogue$6);
)",
                            tiling.wgmma ? "Hopper" : "Portable",
                            ProblemSource(gemm, tiling, writer.sizes()), operands[0], operands[1],
                            operands.end()[-2], operands.back(),
                            tiling.wgmma ? PrefetchSource(region, gemm, tiling) : "");
  return writer.Finish(std::move(call), EmitterKind::kGemm, body + bound.end,
                       (gemm.bound ? "#include \"row/partials.cuh\"\n" : "") +
                           TileSource(gemm, tiling, tiles <= resident,
                                      region.IsWeight(gemm.operands.maps[1].argument) &&
                                          (tiling.inner_steps == 0 ||
                                           region.IsWeight(gemm.operands.maps[2].argument)) &&
                                          !gemm.operands.matrices_of_b,
                                      gemm.bound || options.checks_fp16_range),
                       bound.finisher);
}

}  // namespace

std::vector<KernelCall> EmitGemm(const Region& region, const GemmSchedule& schedule,
                                 const PassOptions& options) {
  if (schedule.problem.is_packed()) return EmitPackedGemm(region, schedule, options);
  const DeviceDescription& device = options.device;
  std::vector<GemmTiling> tilings = ChooseGemmTilings(schedule.problem, options);
  if (tilings.front().wgmma &&
      CountTiles(schedule.problem, tilings.front()) <= device.multiprocessors) {
    std::ranges::stable_sort(tilings, {}, [&](const GemmTiling& tiling) {
      return PredictCycles(schedule.problem, tiling, device) +
             CrowdingCycles(schedule.problem, tiling, device);
    });
  }
  // Kernels with little work differ little, and a model has many to compile.
  const double work_us =
      GemmRooflineUs(schedule.problem, device.MemoryUs(schedule.cost.bytes), device);
  const size_t usual = !options.tunes ? 6
                       : work_us < 1  ? 1
                       : work_us < 5  ? 3
                       : work_us < 13 ? 4
                                      : 8;
  tilings.resize(
      std::min(tilings.size(), options.takes_sizes ? usual : std::max<size_t>(usual, 6)));
  std::vector<KernelCall> candidates;
  candidates.reserve(tilings.size());
  for (const GemmTiling& tiling : tilings) {
    candidates.push_back(GemmKernel(region, schedule, tiling, options));
    candidates.back().is_long_shot = candidates.size() > usual;
  }
  return candidates;
}

}  // namespace opf
