#include "codegen/conv/persistent/tilings.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "codegen/conv/persistent/cost.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

constexpr int64_t kMostBricks = 32;
constexpr int64_t kMostGroups = 6;  // In a block.
constexpr int64_t kMostStrip = 64;
constexpr size_t kMostPersistentTilings = 11;

// The least number from `least` on that leaves the same remainder as `like`.
int64_t CongruentFrom(int64_t least, int64_t like, int64_t modulus) {
  return least + FloorMod(like - least, modulus);
}

class PersistentSearch {
 public:
  PersistentSearch(const ConvProblem& problem, const DeviceDescription& device)
      : problem_(problem), device_(device) {}

  void TryForm(const CellForm& form) {
    using enum PatchTile::Brick;
    tiling_ = {};
    tiling_.form = form;
    tiling_.round_blocks = form.layout().blocks;
    for (int i = 1; i < 4; ++i)
      cells_[i] = CeilDiv(problem_.epilogue.windows(i) * problem_.epilogue.window[i], form.cell[i]);
    if (form.holds_weights) return TryRing();
    if (form.sharers[3] > 1) {
      cells_[3] = form.sharers[3];
      return TryRows(kSquare, cells_[3]);
    }
    for (const int64_t most : {8, 16, 32, 64, 128}) {
      if (most < 2 * cells_[3] && cells_[2] > 4) TryRows(kSquare, EvenShare(cells_[3], most, 8));
    }
    for (const int64_t most : {64, 128, 256}) {
      if (most == 64 || most < 2 * cells_[3]) TryRows(kRow, EvenShare(cells_[3], most, 2));
    }
    for (int64_t count = 1; count <= 4 && cells_[2] > 1; ++count)
      TryRows(kWrapped, EvenShare(cells_[3], CeilDiv(cells_[3], count), 2));
  }

  std::vector<PersistentTiling> Best() const { return FastestFirst(best_, kMostPersistentTilings); }

 private:
  // Of as few parts as `most` allows. A lone part need not be a multiple of `step`.
  static int64_t EvenShare(int64_t count, int64_t most, int64_t step) {
    return count <= most ? count : EvenPart(count, most, step);
  }

  int64_t RowsIn(int64_t bricks) const {
    if (tiling_.brick != PatchTile::Brick::kWrapped) return bricks * tiling_.brick_cells()[2];
    const int64_t room = bricks * 64 - tiling_.cells[3];
    return room < 0 ? 0 : room / tiling_.patch[3] + 1;
  }

  void TryRows(PatchTile::Brick brick, int64_t width) {
    using enum PatchTile::Brick;
    PersistentTiling& tiling = tiling_;
    tiling.brick = brick;
    tiling.cells[3] = width;
    tiling.SizeRows(tiling.form.layout(), problem_.loads_channels_last);
    int64_t tried = 0;
    for (const int64_t count : {1, 2, 3, 4, 5, 6, 8, 10, 12, 16}) {
      const int64_t most = RowsIn(count);
      if (most < (brick == kWrapped ? 2 : 1)) continue;
      const int64_t rows = brick == kWrapped ? std::min(most, cells_[2])
                                             : EvenShare(cells_[2], most, brick == kSquare ? 8 : 1);
      if (std::exchange(tried, rows) == rows) continue;
      tiling.cells[2] = rows;
      tiling.bricks[2] = brick == kWrapped ? 1 : CeilDiv(rows, tiling.brick_cells()[2]);
      tiling.bricks[3] = CeilDiv(width + (brick == kWrapped ? (rows - 1) * tiling.patch[3] : 0),
                                 tiling.brick_cells()[3]);
      if (!TryLayers()) return;
    }
  }

  // A tile is a whole row of cells.
  void TryRing() {
    tiling_.is_ring = true;
    tiling_.brick = PatchTile::Brick::kRow;
    tiling_.cells = {1, 1, 1, RoundUp(cells_[3], tiling_.form.held_cells())};
    tiling_.bricks[3] = CeilDiv(cells_[3], tiling_.brick_cells()[3]);
    tiling_.SizeRows(tiling_.form.layout(), problem_.loads_channels_last);
    if (tiling_.units() % 2 == 0) TryTile();
  }

  // Whether any fits.
  bool TryLayers() {
    int64_t tried = 0;
    for (const int64_t most : {1, 2, 3, 4, 6, 8}) {
      const int64_t layers = EvenShare(cells_[1], most, 1);
      if (std::exchange(tried, layers) == layers) continue;
      tiling_.cells[1] = tiling_.bricks[1] = layers;
      if (Volume(tiling_.bricks) > kMostBricks || !TryTile()) return most > 1;
    }
    return true;
  }

  bool TryTile() {
    PersistentTiling& tiling = tiling_;
    const PatchLayout& layout = tiling.form.layout();
    tiling.cells[0] = tiling.outputs[0] = tiling.patch[0] = 1;
    tiling.tiles[0] = layout.batch;
    for (int i = 1; i < 4; ++i) {
      tiling.outputs[i] = tiling.cells[i] * tiling.form.cell[i];
      tiling.tiles[i] = CeilDiv(cells_[i], tiling.cells[i]);
      if (i < 3) tiling.patch[i] = tiling.cells[i] + layout.axes[i - 1].halo;
    }
    if (tiling.is_ring) ++tiling.patch[2];
    tiling.SizeBundles(layout);
    tiling.patch_units = RoundUp(layout.blocks * layout.block_bundles * tiling.bundle_units, 8);
    tiling.collected = {};
    tiling.joined_tiles = 1;
    if (!TryWorkers()) return false;
    if (problem_.epilogue.stores_with_gaps) return true;
    tiling.collected = CollectTile(problem_, tiling);
    if (tiling.collected.sink < 0) return true;
    tiling.joined_tiles = CountJoinedTiles();
    TryWorkers();
    return true;
  }

  int64_t CountJoinedTiles() const {
    const CollectedTile& collected = tiling_.collected;
    const int axis = collected.first_run_axis;
    if (collected.word * collected.width == kSectorBytes ||
        collected.longest_run() * collected.width < kSectorBytes)
      return 1;
    return collected.runs() == collected.extents[0] ? tiling_.image_tiles() : tiling_.tiles[axis];
  }

  bool TryWorkers() {
    PersistentTiling& tiling = tiling_;
    if (tiling.form.holds_weights) return TryTurns();
    bool fits = false;
    for (tiling.groups = 1; tiling.groups <= std::min(kMostGroups, tiling.units());
         ++tiling.groups) {
      if (problem_.epilogue.has_totals() && tiling.groups % tiling.form.parts != 0) continue;
      const int64_t gather_registers = ShareGather();
      for (tiling.workers = tiling.groups > 1 ? 1 : 2;
           tiling.workers * tiling.groups <= kMostGroups; ++tiling.workers) {
        if (!FitSharedMemory()) break;
        for (const bool holds : {false, true}) {
          tiling.holds_next_patch = holds;
          if (!FitsRegisters(gather_registers)) break;
          fits = true;
          Rate();
        }
      }
    }
    // A larger tile may have units for more groups.
    return fits || tiling.units() < 4;
  }

  // Each of two groups stores the runs of its own channels.
  bool TryTurns() {
    PersistentTiling& tiling = tiling_;
    tiling.groups = 2;
    if (!FitSharedMemory()) return false;
    if (tiling.collected.sink >= 0 && tiling.form.parts == 1) return true;
    if (FitsRegisters(ShareGather())) Rate();
    return true;
  }

  // Returns the registers that a thread needs for its share of a patch.
  int64_t ShareGather() {
    constexpr int64_t kRunRegisters = 3;
    PersistentTiling& tiling = tiling_;
    const PatchLayout& layout = tiling.form.layout();
    const int64_t bundles = layout.blocks * layout.block_bundles;
    const auto registers = [&](int64_t together) {
      tiling.GatherInRuns(layout, together);
      tiling.runs_per_call = CeilDiv(tiling.gathered, tiling.threads() * tiling.gather_calls());
      return tiling.runs_per_call * (together * tiling.form.of_bundle.registers + kRunRegisters);
    };
    int64_t best = 1;
    for (int64_t together = 2; !problem_.loads_channels_last && bundles % together == 0;
         together *= 2)
      best = registers(together) < registers(best) ? together : best;
    return registers(best);
  }

  bool FitsRegisters(int64_t gather_registers) {
    constexpr int64_t kOtherRegisters = 32;
    PersistentTiling& tiling = tiling_;
    const int64_t all = std::min<int64_t>(
        device_.architecture().registers / (tiling.threads() * tiling.workers) / 8 * 8, 255);
    const int64_t sums = tiling.form.sums();
    tiling.spare_registers =
        all - tiling.form.total_registers - tiling.form.weights_registers() - kOtherRegisters -
        (tiling.holds_next_patch ? sums + gather_registers : std::max(sums, gather_registers));
    return tiling.spare_registers >= 0;
  }

  bool FitSharedMemory() {
    // compute-sanitizer takes wgmma's strided operand for this many contiguous bytes.
    constexpr int64_t kOperandUnits = 128;
    PersistentTiling& tiling = tiling_;
    const Architecture& architecture = device_.architecture();
    // The last brick reads on beyond the tile's cells.
    const Box covered = tiling.brick_cells();
    const int64_t beyond = (tiling.bricks[2] * covered[2] - tiling.cells[2]) * tiling.patch[3] +
                           tiling.bricks[3] * covered[3] - tiling.cells[3];
    tiling.worker_units = tiling.patch_units + RoundUp(tiling.collected.bytes, 128) / 16;
    tiling.shared_bytes = RoundUp(problem_.epilogue.staged_bytes, 128) +
                          tiling.form.shared_weights_bytes() +
                          16 * (tiling.workers * tiling.worker_units + beyond + kOperandUnits);
    return tiling.shared_bytes <= architecture.shared_bytes - architecture.system_shared_bytes;
  }

  // The last round of strips should be nearly full, and ending one takes a part of a tile's time.
  void ChooseStrip(int64_t blocks) {
    PersistentTiling& tiling = tiling_;
    const auto length = [&](int64_t strip) {
      const int64_t strips = tiling.tiles[0] * CeilDiv(tiling.image_tiles(), strip);
      return CeilDiv(strips, blocks * tiling.workers) * (3 * (strip + tiling.lead_rows()) + 1);
    };
    tiling.strip = 1;
    if (!problem_.epilogue.has_totals() && tiling.joined_tiles == 1 && !tiling.is_ring) return;
    for (int64_t most = 2; most <= kMostStrip; most += CeilDiv(most, 4)) {
      const int64_t strip = EvenShare(tiling.image_tiles(), most, 1);
      if (length(strip) < length(tiling.strip)) tiling.strip = strip;
    }
  }

  void Rate() {
    PersistentTiling& tiling = tiling_;
    const CellForm& form = tiling.form;
    const int64_t of_panel = device_.multiprocessors / form.panels();
    if (of_panel == 0) return;
    ChooseStrip(of_panel);
    tiling.blocks = form.panels() * std::min(of_panel, tiling.tiles[0] * tiling.image_strips());
    tiling.time_us = PredictUs(problem_, tiling, device_);
    PersistentTiling& known = best_[{form.width(), form.sums(), tiling.groups, tiling.workers,
                                     tiling.collected.sink, tiling.holds_next_patch ? 1 : 0,
                                     form.quad_takes_rows ? 1 : 0, form.holds_weights ? 1 : 0}];
    if (known.time_us == 0 || tiling.time_us < known.time_us) known = tiling;
  }

  const ConvProblem& problem_;
  const DeviceDescription& device_;
  Box cells_ = {};  // Of an image.
  PersistentTiling tiling_;
  // The model is rough, so the tuner gets the best of each kind.
  std::map<std::array<int64_t, 8>, PersistentTiling> best_;
};

}  // namespace

std::string PersistentTiling::ToString() const {
  const auto times = [](const Box& box) {
    return absl::StrCat(box[1], " x ", box[2], " x ", box[3]);
  };
  return absl::StrCat(
      "persistent, ", times(cells), " cells",
      Volume(form.cell) > 1 ? " of " + times(form.cell) : "", " by ", form.parts, " x ",
      form.columns, " channels, ", form.sums(), " sums, ",
      form.products->merged > 1 ? absl::StrCat(form.products->merged, " phases merged, ") : "",
      workers, " x ", threads(), " threads", form.quad_takes_rows ? ", by rows" : "",
      form.holds_weights ? ", weights in registers" : "",
      brick == Brick::kWrapped ? ", wrapped" : "", collected.sink >= 0 ? ", collected" : "",
      holds_next_patch ? ", loading ahead" : "");
}

CollectedTile CollectTile(const ConvProblem& problem, const PersistentTiling& tiling) {
  const ConvEpilogue& epilogue = problem.epilogue;
  const CellForm& form = tiling.form;
  CollectedTile collected{.sink = epilogue.LargestPlanarSink()};
  if (collected.sink < 0) return {};
  const ConvEpilogue::Sink& sink = epilogue.sinks[collected.sink];
  if (sink.per_window[3] < form.sharers[3]) return {};
  const Box sizes = epilogue.SizesOf(sink);
  const int64_t width = ByteWidth(sink.stored.source->dtype());
  const int64_t vector = 16 / width;
  const Box held = {form.columns * form.parts, tiling.outputs[1], tiling.outputs[2],
                    tiling.outputs[3]};
  for (int i = 0; i < 4; ++i)
    collected.extents[i] = std::min(held[i] / epilogue.window[i] * sink.per_window[i], sizes[i]);
  while (collected.first_run_axis > 1 &&
         collected.extents[collected.first_run_axis] == sizes[collected.first_run_axis])
    --collected.first_run_axis;
  collected.alignment = std::gcd(std::gcd(sizes[3], collected.extents[3]), vector);
  const int axis = collected.first_run_axis;
  collected.width = width;
  collected.word = std::gcd(
      std::gcd(sizes[axis], collected.extents[axis]) * Product(std::span(sizes).subspan(axis + 1)),
      2 * vector);

  collected.strides[3] = 1;
  int64_t in_output = 1;
  for (int i = 3; i > 0; --i) {
    in_output *= sizes[i];
    const int64_t margins = i == axis ? 2 * collected.margin() : 0;
    collected.strides[i - 1] =
        CongruentFrom(collected.extents[i] * collected.strides[i] + margins, in_output, vector);
  }
  const int64_t share = form.BoxOf(sink.per_window)[0];
  const int64_t dense = share * collected.strides[0];
  // A warp stores to four boxes of channels at once, or to eight if it holds their weights.
  const int64_t apart = form.holds_weights ? vector : 2 * vector;
  collected.box_stride = CongruentFrom(dense, apart + dense % vector, 8 * vector);
  collected.bytes =
      (CeilDiv(collected.extents[0], share) * collected.box_stride + 3 * vector) * width;
  return collected;
}

std::vector<PersistentTiling> ChoosePersistentTilings(const Region& region, const ConvShape& conv,
                                                      const ConvProblem& problem,
                                                      const PassOptions& options) {
  if (!options.uses_wgmma() || problem.layout.is_split) return {};
  DeviceDescription device = options.device;
  if (options.persistent_conv_blocks > 0) device.multiprocessors = options.persistent_conv_blocks;
  PersistentSearch search(problem, device);
  for (const CellForm& form : ChooseCellForms(region, conv, problem, device)) search.TryForm(form);
  return search.Best();
}

}  // namespace opf
