// A product's kernel is one of two hand-written main loops, given a tile's shape and an epilogue.
#include <algorithm>
#include <array>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "codegen/emitters.h"
#include "codegen/kernel_writer.h"
#include "codegen/tilings.h"

namespace opf {
namespace {

// PTX lists each sum of a thread as an operand, so the instruction is spelled for each width.
std::string WgmmaSource(const TileSchedule& product, int columns) {
  const Ints sums = Range(0, columns / 2);
  const auto list = [&](std::string_view form) {
    return absl::StrJoin(sums, ", ", [&](std::string* out, int64_t i) {
      absl::StrAppend(out, absl::StrReplaceAll(form, {{"#", absl::StrCat(i)}}));
    });
  };
  const bool tf32 = product.is_tf32();
  return absl::Substitute(R"(  static void Wgmma(f32 (&sums)[$0], u64 a, u64 b, bool adds) {
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %$1, 0;"
        "wgmma.mma_async.sync.aligned.m64n$2k$3.f32.$4.$4 {$5}, %$0, %$6, adds, 1, 1$7; }"
        : $8
        : "l"(a), "l"(b), "r"(int{adds}));
  }
)",
                          sums.size(), sums.size() + 2, columns, tf32 ? 8 : 16,
                          tf32 ? "tf32" : Name(product.operands[0].dtype), list("%#"),
                          sums.size() + 1, tf32 ? "" : ", 0, 0", list(R"("+f"(sums[#]))"));
}

std::string_view OperandsName(const TileSchedule& product) {
  if (product.is_split()) return "Split";
  if (product.is_tf32()) return "Tf32";
  return product.operands[0].dtype == DType::kF16 ? "F16" : "Bf16";
}

std::string TileSource(const TileSchedule& product, const Tiling& tiling) {
  std::string source = absl::Substitute(R"(#include "$0_product.cuh"

struct Tile {
  static constexpr Operands kOperands = Operands::k$1;
  static constexpr int kRows = $2, kColumns = $3, kGroups = $4, kStages = $5, kSharedBytes = $6;
  static constexpr int kSpan = $7, kLanes = $8;
)",
                                        tiling.wgmma ? "hopper" : "portable", OperandsName(product),
                                        tiling.rows, tiling.columns, tiling.groups, tiling.stages(),
                                        tiling.shared_bytes(), product.span, product.lanes);
  if (tiling.wgmma) {
    constexpr std::array kPairings = {"None", "Stacked", "SideBySide"};
    absl::StrAppend(&source, "  static constexpr Pairing kPairing = Pairing::k",
                    kPairings[static_cast<int>(tiling.pairing)], ";\n",
                    WgmmaSource(product, tiling.columns));
  }
  return source + "};\n";
}

std::string MatrixSource(const TensorMap& map) {
  const int width = ByteWidth(map.dtype);
  return absl::Substitute("{reinterpret_cast<const u8*>(in$0 + $1), $2, $3, $4}", map.argument,
                          map.offset, map.pitch * width,
                          map.matrices > 1 ? map.matrix_stride * width : 0, map.columns * width);
}

// The extent is the batch, or the rows of a single product.
std::string ProblemSource(const TileSchedule& product) {
  std::string source = absl::Substitute(
      "$0, $1, $2, $3, $4",
      product.batch == 1 ? "1, int(extent)" : absl::StrCat("int(extent), ", product.m), product.n,
      CountSteps(product), product.operands[0].matrices > 1, product.operands[1].matrices > 1);
  for (const int argument : product.units) absl::StrAppend(&source, ", in", argument);
  return source;
}

// An input with a row's or the result's size is taken to be read in the product's order.
std::string PrefetchSource(const Region& region, const TileSchedule& product,
                           const ScalarProgram& epilogue) {
  std::set<int64_t> read;
  for (Scalar scalar = 0; scalar < epilogue.size(); ++scalar) {
    if (epilogue[scalar].kind == Instruction::Kind::kLoad) read.insert(epilogue[scalar].number);
  }
  read.erase(std::ssize(region.inputs));
  std::string source = ",\n      [&](const Problem& problem, Corner corner) {\n";
  for (const int64_t input : read) {
    const int64_t elements = region.inputs[input]->type.elements();
    if (elements != product.n && elements != product.sums->type.elements()) continue;
    absl::SubstituteAndAppend(&source, "        Prefetch$0<Tile>(in$1, problem, corner);\n",
                              elements == product.n ? "Row" : "Tile", input);
  }
  return source + "      }";
}

KernelCall TileKernel(const Region& region, const TileSchedule& product,
                      const ScalarProgram& epilogue, const Tiling& tiling,
                      const PassOptions& options) {
  const int64_t tiles = CountTiles(product, tiling);
  const int64_t resident =
      options.device.multiprocessors - options.device.multiprocessors % tiling.cluster();
  KernelCall call{.variant = absl::StrCat(product.is_split() ? "fp32 as 3 x fp16, " : "",
                                          product.is_tf32() ? "tf32, " : "", tiling.ToString()),
                  .extent = product.batch == 1 ? product.m : product.batch,
                  .blocks = tiling.wgmma ? std::min(tiles, resident) : tiles,
                  .threads = tiling.threads(),
                  .cluster = tiling.cluster(),
                  .shared_bytes = tiling.shared_bytes(),
                  .tf32 = product.is_tf32()};
  std::vector<std::string> operands;
  for (TensorMap map : product.operands) {
    map.box_rows = operands.size() % 2 == 0 ? tiling.rows : tiling.columns;
    if (tiling.wgmma) call.tensor_maps.push_back(map);
    call.guards.push_back({Guard::Kind::kAligned, kTileAlignment, map.argument});
    operands.push_back(tiling.wgmma ? absl::StrCat("map", operands.size()) : MatrixSource(map));
  }
  KernelWriter writer(region, options, product.sums);
  // The epilogue reads the sums at their positions in the whole product.
  const std::string body = absl::Substitute(
      R"(  const auto epilogue = [&](const f32* sums, Index row, Index span, Index lane, bool in_range) {
    using Rows = RowLayout<Tile::kLanes, 1, 1, false>;
    const f32* in$0 = sums - (row * $1 + span * Tile::kSpan);
$2  };
  $3Product<Tile>::Run(
      {$4},
      {$5, $6},
      {$7, $8}, epilogue$9);
)",
      region.inputs.size(), product.n, writer.Write(epilogue, 4),
      tiling.wgmma ? "Hopper" : "Portable", ProblemSource(product), operands[0], operands[1],
      operands.end()[-2], operands.back(),
      tiling.wgmma ? PrefetchSource(region, product, epilogue) : "");
  return writer.Finish(std::move(call), "tile", body, TileSource(product, tiling));
}

}  // namespace

std::vector<KernelCall> EmitTiles(const Region& region, const Schedule& schedule,
                                  const PassOptions& options) {
  ScalarProgram epilogue;
  const TileSchedule product =
      ScheduleTiles(region, *std::get<TileSchedule>(schedule.form).sums->producer, epilogue);
  std::vector<Tiling> tilings = ChooseTilings(schedule, options);
  if (schedule.cost.bytes < kMinTunedBytes) tilings.resize(1);
  std::vector<KernelCall> candidates;
  candidates.reserve(tilings.size());
  for (const Tiling& tiling : tilings)
    candidates.push_back(TileKernel(region, product, epilogue, tiling, options));
  return candidates;
}

}  // namespace opf
