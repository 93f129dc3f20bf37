// A product's kernel is one of two hand-written main loops, given a tile's shape and an epilogue.
#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "absl/strings/substitute.h"
#include "codegen/emitters.h"
#include "codegen/scalar/kernel_writer.h"
#include "codegen/matmul/tensor_cores.h"
#include "codegen/matmul/tilings.h"

namespace opf {
namespace {

// Few rows are loaded as such. It is a power of two, so that kernels serve many sizes.
int RowsOfA(const TileSchedule& product, const Tiling& tiling) {
  return static_cast<int>(std::clamp<int64_t>(PowerOfTwoAtLeast(product.m), 8, tiling.rows));
}

std::string WindowsSource(const TensorMap& a) {
  if (!a.windows) return {};
  const auto& [image, counts, taps, strides, dilations, pads] = *a.windows;
  return absl::StrCat(
      absl::Substitute(R"(  static WindowCorner Window(u32 row, u32 k) {
    return {int(k % $0), int(row % $1 * $2) - $3, int(row / $1 % $4 * $5) - $6, int(row / $7),
)",
                       image[3], counts[1], strides[1], pads[1], counts[0], strides[0], pads[0],
                       Product(counts)),
      absl::Substitute("            u16(k / $0 % $1 * $2), u16(k / $0 / $1 * $3)};\n  }\n",
                       image[3], taps[1], dilations[1], dilations[0]));
}

std::string_view OperandsOf(const TileSchedule& product) {
  if (product.has_parts()) return "Tf32Parts";
  return product.is_split() ? "Split" : OperandsName(product.operands[0].dtype);
}

std::string TileSource(const TileSchedule& product, const Tiling& tiling, bool is_one_wave,
                       bool has_weights) {
  std::string source =
      absl::Substitute(R"(#include "$0_product.cuh"

struct Tile {
  static constexpr Operands kOperands = Operands::k$1;
  static constexpr int kRows = $2, kColumns = $3, kGroups = $4, kStages = $5, kSharedBytes = $6;
  static constexpr int kSpan = $7, kLanes = $8, kMixSpan = $9;
)",
                       tiling.wgmma ? "hopper" : "portable", OperandsOf(product), tiling.rows,
                       tiling.columns, tiling.groups, tiling.stages(), tiling.shared_bytes(),
                       product.span, product.lanes, product.mix_span);
  if (tiling.wgmma) {
    constexpr std::array kPairings = {"None", "Stacked", "SideBySide"};
    const int rows_at_once = tiling.rows * (tiling.pairing == Tiling::Pairing::kStacked ? 2 : 1);
    const int columns_at_once =
        tiling.columns * (tiling.pairing == Tiling::Pairing::kSideBySide ? 2 : 1);
    absl::SubstituteAndAppend(
        &source, R"(  static constexpr Pairing kPairing = Pairing::k$0;
  static constexpr int kRowsOfA = $1, kBoxes = $2;
  static constexpr bool kStreamsA = $7, kStreamsB = $3, kIsRagged = $4;
  using Result = $5;
$6)",
        kPairings[static_cast<int>(tiling.pairing)], RowsOfA(product, tiling), tiling.boxes,
        is_one_wave || (product.m <= rows_at_once && product.operands[1].matrices == product.batch),
        product.n % columns_at_once != 0, product.result ? product.result->dtype : DType::kF32,
        (product.has_parts() ? RegisterWgmmaSource : WgmmaSource)(product.operands[0].dtype,
                                                                  tiling.columns),
        !product.operands[0].windows &&
            (is_one_wave ||
             (product.n <= columns_at_once && product.operands[0].matrices == product.batch)));
    absl::SubstituteAndAppend(
        &source,
        "  static constexpr bool kIsLight = $0, kHasWeights = $1, kStagesResidual = $3;\n"
        "  static constexpr int kSumsPerResult = $2;\n  static constexpr bool kKeepsB = $4;\n",
        tiling.is_light, has_weights, product.sums_per_result(), tiling.stages_residual,
        tiling.kept_steps > 0);
    source += WindowsSource(product.operands[0]);
  }
  return source + "};\n";
}

// The extent is the batch, or the rows of a single product.
std::string ProblemSource(const TileSchedule& product) {
  std::string source = absl::Substitute(
      "$0, $1, $2, $3, $4",
      product.batch == 1 ? "1, int(extent)"
                         : absl::StrCat("int(extent), int(", SizeText(product.m), ")"),
      product.n, CountSteps(product), product.operands[0].matrices > 1,
      product.operands[1].matrices > 1);
  for (const int argument : product.units) absl::StrAppend(&source, ", in", argument);
  if (product.has_parts()) absl::StrAppend(&source, ", nullptr, nullptr, in", product.range);
  return source;
}

// An input with a row's or the result's size is taken to be read in the product's order.
std::string PrefetchSource(const Region& region, const TileSchedule& product,
                           const ScalarProgram& epilogue, const Tiling& tiling) {
  std::set<int64_t> read;
  for (Scalar scalar = 0; scalar < epilogue.size(); ++scalar) {
    if (epilogue[scalar].kind == Instruction::Kind::kLoad) read.insert(epilogue[scalar].number);
  }
  read.erase(std::ssize(region.inputs));
  if (product.residual && tiling.stages_residual) read.erase(*product.residual);
  std::string source = ",\n      [&](const Problem& problem, Corner corner) {\n";
  for (const int64_t input : read) {
    const int64_t elements = region.inputs[input]->type.elements();
    if (elements != product.n && elements != product.sums->type.elements()) continue;
    absl::SubstituteAndAppend(&source, "        Prefetch$0<Tile>(in$1, problem, corner);\n",
                              elements == product.n ? "Row" : "Tile", input);
  }
  return source + "      }";
}

std::string MixSource(const Region& region, const TileSchedule& product, KernelWriter& writer) {
  if (product.mix_span == 0) return "  const int mix = 0;\n";
  std::string source = R"(  const auto mix = [&](f32* own, Index row, Index run, Index quad) {
    const auto give = [&](auto... values) { Assign(own, values...); };
)";
  for (const auto& [first_run, program] : ScalarizeMix(region, product) | std::views::reverse) {
    absl::SubstituteAndAppend(&source,
                              "    if (run >= $0) {\n      run -= $0;\n$1      return;\n    }\n",
                              first_run, writer.Write(program, 6));
  }
  return source + "  };\n";
}

// Adds the tensor maps and guards that the epilogue needs to `call`.
std::string BoxEpilogueSource(const Region& region, const TileSchedule& product,
                              const Tiling& tiling, KernelWriter& writer, KernelCall& call) {
  const std::optional<int> staged = tiling.stages_residual ? product.residual : std::nullopt;
  const auto target = [&](int argument) {
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, argument});
    if (tiling.boxes == 0) return std::string("out0");
    call.tensor_maps.emplace_back(*product.result).argument = argument;
    return absl::StrCat("map", call.tensor_maps.size() - 1);
  };
  const std::string result = target(product.result->argument);
  return absl::Substitute(R"(  const BoxEpilogue epilogue{$0, $1,
      [&](const f32* own, const f32* staged, Index row, Index pair, auto give) {
$2  }};
)",
                          result, staged ? target(*staged) : result,
                          writer.Write(ScalarizePair(region, product, staged), 4));
}

std::string TileVariant(const TileSchedule& product, const Tiling& tiling) {
  return absl::StrCat(product.is_split() ? "fp32 as 3 x fp16, " : "",
                      product.has_parts() ? "fp32 as 3 x tf32, " : "",
                      product.is_tf32() ? "tf32, " : "", tiling.ToString());
}

KernelCall TileKernel(const Region& region, const TileSchedule& product,
                      const ScalarProgram& epilogue, const Tiling& tiling,
                      const PassOptions& options) {
  const int64_t tiles = CountTiles(product, tiling);
  const int at_once = tiling.is_light ? 2 : 1;
  const int64_t resident =
      int64_t{options.device.multiprocessors} * at_once / tiling.cluster() * tiling.cluster();
  KernelCall call{.variant = TileVariant(product, tiling),
                  .extent = product.batch == 1 ? product.m : product.batch,
                  .blocks = tiling.wgmma ? std::min(tiles, resident) : tiles,
                  .threads = tiling.threads(),
                  .cluster = tiling.cluster(),
                  // setmaxnreg takes effect only where the bounds name the number of blocks.
                  .resident_blocks = tiling.wgmma ? at_once : 0,
                  .shared_bytes = tiling.shared_bytes(),
                  .is_one_light_wave = tiling.is_light && tiles <= options.device.multiprocessors,
                  .tf32 = product.is_tf32(),
                  .splits_fp32 = product.is_split() || product.has_parts()};
  std::vector<std::string> operands;
  for (TensorMap map : product.operands) {
    const bool is_a = operands.empty() || (product.is_split() && operands.size() == 2);
    map.box_rows = is_a ? RowsOfA(product, tiling) : tiling.columns;
    map.rounds_to_tf32 = product.is_tf32();
    if (tiling.wgmma) call.tensor_maps.push_back(map);
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map.argument});
    operands.push_back(tiling.wgmma ? absl::StrCat("map", operands.size()) : MatrixSource(map));
  }
  if (tiling.wgmma && product.batch == 1 && RowsOfA(product, tiling) < tiling.rows)
    call.guards.push_back({Guard::Kind::kExtentAtMost, RowsOfA(product, tiling)});
  KernelWriter writer(region, options, product.sums, product.product);
  if (tiling.wgmma) writer.LeaveWaitToBody();
  std::string body = MixSource(region, product, writer);
  if (product.result && (tiling.boxes > 0 || tiling.is_light)) {
    body += BoxEpilogueSource(region, product, tiling, writer, call);
  } else {
    // The epilogue reads the sums at their positions in the whole product.
    body += absl::Substitute(
        R"(  const auto epilogue = [&](const f32* sums, Index row, Index span, Index lane, bool in_range) {
    using Rows = RowLayout<Tile::kLanes, 1, 1, false>;
    const f32* in$0 = sums - (row * $1 + span * Tile::kSpan);
$2  };
)",
        region.inputs.size(), product.n, writer.Write(epilogue, 4));
  }
  absl::SubstituteAndAppend(&body, R"(  $0Product<Tile>::Run(
      {$1},
      {$2, $3},
      {$4, $5}, mix, epilogue$6);
)",
                            tiling.wgmma ? "Hopper" : "Portable", ProblemSource(product),
                            operands[0], operands[1], operands.end()[-2], operands.back(),
                            tiling.wgmma ? PrefetchSource(region, product, epilogue, tiling) : "");
  return writer.Finish(std::move(call), "tile", body,
                       TileSource(product, tiling, tiles <= resident,
                                  region.IsWeight(product.operands[1].argument)));
}

}  // namespace

std::vector<KernelCall> EmitTiles(const Region& region, const Schedule& schedule,
                                  const PassOptions& options) {
  ScalarProgram epilogue;
  const TileSchedule product = ScheduleTiles(
      region, *std::get<TileSchedule>(schedule.form).product->producer, options, epilogue);
  std::vector<Tiling> tilings = ChooseTilings(schedule, options);
  // Short kernels differ little, and a network has many to compile.
  const size_t most = !options.tunes || schedule.cost.time_us < 3 ? 1
                      : schedule.cost.time_us < 15                ? 3
                                                                  : 6;
  tilings.resize(std::min(tilings.size(), most));
  std::vector<KernelCall> candidates;
  candidates.reserve(tilings.size());
  for (const Tiling& tiling : tilings)
    candidates.push_back(TileKernel(region, product, epilogue, tiling, options));
  return candidates;
}

}  // namespace opf
