// The tables that tell the persistent kernel what to multiply, and where its weights come from.
#include <algorithm>

#include "codegen/conv/kernel.h"
#include "codegen/conv/persistent/kernel.h"
#include "codegen/conv/table_sources.h"
#include "codegen/matmul/tensor_cores.h"

namespace opf {
namespace {

std::string SpatialSource(const Box& box) {
  return absl::Substitute("{$0, $1, $2}", box[1], box[2], box[3]);
}

void AddProducts(const PersistentTiling& tiling, TableSources& sources) {
  const CellProducts& products = *tiling.form.products;
  std::vector<std::string> entries;
  Ints firsts = {0};
  size_t most = 0;
  for (const auto& of_phase : products.of_phases) {
    for (const auto& [first, second, weights] : of_phase) {
      const int64_t place = tiling.PlaceOf(*first);
      entries.push_back(absl::Substitute("{{$0 | $1 << 16}, $2}", place,
                                         second != nullptr ? tiling.PlaceOf(*second) - place : 0,
                                         weights));
    }
    firsts.push_back(std::ssize(entries));
    most = std::max(most, of_phase.size());
  }
  absl::SubstituteAndAppend(&sources.members,
                            "  static constexpr int kBlocks = $0, kBlockUnits = $1, kBlockChunks = "
                            "$2, kMostProducts = $3;\n",
                            products.layout->blocks,
                            products.layout->block_bundles * tiling.bundle_units,
                            products.weights.size(), most);
  sources.Add("Product", "Products", entries);
  sources.Add("u32", "FirstProduct", firsts);
}

// For each lane of each chunk of weights in shared memory, its place in a packed row.
Ints PackedPlaces(const PatchLayout& packed, const Ints& order, const CellProducts& products) {
  const PatchLayout& layout = *products.layout;
  Ints places(packed.input_channels * packed.taps + 1);
  for (int64_t i = 0; i < std::ssize(order); ++i) places[order[i]] = i;
  const int64_t per_block = layout.block_bundles * layout.bundle_channels * layout.taps;
  Ints sources;
  for (int64_t block = 0; block < layout.blocks; ++block) {
    for (const CellProducts::WeightsChunk& chunk : products.weights) {
      for (const Ints* weights : chunk) {
        for (int64_t lane = 0; lane < layout.lanes(); ++lane) {
          const bool is_tap = weights != nullptr && (*weights)[lane] != PatchLayout::kZero &&
                              block * per_block + (*weights)[lane] + 1 < std::ssize(places);
          sources.push_back(is_tap ? places[block * per_block + (*weights)[lane]] : -1);
        }
      }
    }
  }
  return sources;
}

// A piece is a whole chunk if each of those is one in the packed row too.
void AddWeights(const PatchLayout& packed, const CellProducts& products, TableSources& sources) {
  const Ints order = packed.PackingOrder(1);
  const Ints places = PackedPlaces(packed, order, products);
  const int64_t lanes = packed.lanes();
  Ints of_chunks;
  bool are_whole = true;
  for (int64_t i = 0; i < std::ssize(places); ++i) {
    if (i % lanes == 0) of_chunks.push_back(places[i]);
    const int64_t first = of_chunks.back();
    if (first < 0) {
      are_whole &= places[i] < 0;
    } else {
      const bool is_padding =
          first % lanes == 0 && order[first + i % lanes] == packed.input_channels * packed.taps;
      // A zero that meets an input must be known as such.
      are_whole &= first % lanes == 0 && (places[i] < 0 ? is_padding && !products.has_zeros
                                                        : places[i] == first + i % lanes);
    }
  }
  absl::SubstituteAndAppend(&sources.members,
                            "  static constexpr int kPiece = $0, kPackedRow = $1;\n",
                            are_whole ? lanes : 1, order.size());
  // Constant memory would serve a warp's different entries one after another.
  sources.Add("int", "Sources", are_whole ? of_chunks : places, "alignas(16) __device__");
}

std::string PlacesSource(const PersistentTiling& tiling) {
  const CellForm& form = tiling.form;
  return absl::Substitute(
      R"(  static Place PanelAt(u32 panel) {
$0    return {0, channel * $1, group};
  }
  static Place TileAt(u32 tile) {
$2    return {0, 0, 0, w * $3, h * $4, d * $5};
  }
)",
      DigitsSource("panel", {{"channel", form.column_tiles()}, {"group", form.layout().groups}}, 4),
      form.columns * form.parts,
      DigitsSource("tile", {{"w", tiling.tiles[3]}, {"h", tiling.tiles[2]}, {"d", tiling.tiles[1]}},
                   4),
      tiling.cells[3], tiling.cells[2], tiling.cells[1]);
}

}  // namespace

std::string WritePersistentTile(const ConvProblem& problem, const PersistentTiling& tiling,
                                bool has_weights) {
  // Enough for the addresses of a few runs, and for the numbers of a few channels.
  constexpr int64_t kAmpleRegisters = 24;
  const CellForm& form = tiling.form;
  const PatchLayout& layout = form.layout();
  const Box box = form.BoxOf(problem.epilogue.window);
  TableSources sources;
  std::string& members = sources.members;
  absl::SubstituteAndAppend(&members, R"(  using Operand = $0;
  static constexpr bool kHasWeights = $1, kHasZeros = $2, kHasTotals = $3, kWraps = $4;
  static constexpr bool kCollects = $5, kSavesRegisters = $6, kHoldsNextPatch = $9;
  static constexpr int kWorkers = $7, kGroups = $8;
)",
                            layout.dtype, has_weights, form.products->has_zeros,
                            problem.epilogue.has_totals(),
                            tiling.brick == PatchTile::Brick::kWrapped, tiling.collected.sink >= 0,
                            tiling.spare_registers < kAmpleRegisters, tiling.workers, tiling.groups,
                            tiling.holds_next_patch);
  absl::SubstituteAndAppend(&members,
                            "  static constexpr bool kStaggers = $0, kQuadTakesRows = $1;\n",
                            tiling.staggers(), form.quad_takes_rows);
  absl::SubstituteAndAppend(
      &members,
      R"(  static constexpr int kGroupChannels = $0, kPanels = $1, kParts = $2, kColumns = $3;
  static constexpr int kPasses = $4, kApart = $5, kMerged = $6, kBoxChannels = $7;
)",
      layout.output_channels, form.panels(), form.parts, form.columns, form.passes, form.apart,
      form.products->merged, box[0]);
  absl::SubstituteAndAppend(
      &members, R"(  static constexpr Spatial kCell = $0, kUnitCell = $1, kBox = $2;
  static constexpr Spatial kCells = $3, kBricks = $4, kPatch = $5;
)",
      SpatialSource(form.cell), SpatialSource(form.unit_cell), SpatialSource(box),
      SpatialSource(tiling.cells), SpatialSource(tiling.bricks), SpatialSource(tiling.patch));
  absl::SubstituteAndAppend(
      &members,
      R"(  static constexpr int kBrickRows = $0, kBrickPitch = $1, kTiles = $2, kStrip = $3;
  static constexpr int kPatchUnits = $4, kWorkerUnits = $5, kSharedBytes = $6;
  static constexpr int kStagedBytes = $7, kJoinedTiles = $8;
  static constexpr bool kIsSplit = false;
  static constexpr int kPartUnits = 0;
)",
      tiling.brick_cells()[2], tiling.brick_pitch(), tiling.image_tiles(), tiling.strip,
      tiling.patch_units, tiling.worker_units, tiling.shared_bytes,
      RoundUp(problem.epilogue.staged_bytes, 128), tiling.joined_tiles);
  if (const CollectedTile& runs = tiling.collected; runs.sink >= 0) {
    const int64_t copiers = form.holds_weights ? tiling.groups : 1;
    absl::SubstituteAndAppend(
        &members,
        "  static constexpr int kOwnRuns = $1;\n  using Collected = Runs<$0, kOwnRuns, $2, $3>;\n",
        problem.epilogue.sinks[runs.sink].stored.source->dtype(), runs.runs() / copiers, runs.word,
        tiling.threads() / copiers);
  }
  AddProducts(tiling, sources);
  AddWeights(problem.layout, *form.products, sources);
  const int width = static_cast<int>(form.width());
  return absl::StrCat(sources.tables, "\nstruct Tile {\n", members, PlacesSource(tiling),
                      "#ifdef __CUDA_ARCH__\n",
                      form.holds_weights ? RegisterWgmmaSource(layout.dtype, width)
                                         : WgmmaSource(layout.dtype, width),
                      "#endif\n};\n");
}

}  // namespace opf
