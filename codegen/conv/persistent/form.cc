#include "codegen/conv/persistent/form.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "codegen/conv/persistent/held_box.h"
#include "codegen/scalar/roofline.h"
#include "codegen/tiling_search.h"

namespace opf {
namespace {

using Chunk = PatchLayout::Chunk;

constexpr int64_t kMostSums = 136;  // In one thread, which leaves three groups 32 other registers.
constexpr int64_t kMostCellOutputs = 64;
// They are all unrolled, and their tables are part of the source.
constexpr int64_t kMostProducts = 512;
constexpr int64_t kMostPieces = 4096;
constexpr int64_t kLeastPatchBytes = 24 << 10;
constexpr size_t kMostForms = 12;

// A place in the patch that merged phases read, and their weights for it.
struct MergedChunk {
  const Chunk* chunk = nullptr;
  CellProducts::WeightsChunk weights;
};

// Neighbours make a pair. With two bundles those have the same tap, in whichever phase.
std::vector<MergedChunk> MergeChunks(const PatchLayout& layout, int64_t first, int64_t merged) {
  const bool pairs_bundles = layout.block_bundles == 2;
  std::map<std::tuple<int64_t, int64_t, std::array<int64_t, 3>, int64_t>, MergedChunk> chunks;
  for (int64_t phase = 0; phase < merged; ++phase) {
    const auto add = [&](const Chunk& chunk) {
      MergedChunk& own =
          chunks[{pairs_bundles ? 0 : chunk.bundle, chunk.plane, chunk.shift, chunk.bundle}];
      own.chunk = &chunk;
      own.weights.resize(merged);
      own.weights[phase] = &chunk.weights;
    };
    for (const PatchLayout::Slice& slice : layout.slices[first + phase]) {
      add(slice.first);
      if (slice.second) add(*slice.second);
    }
  }
  std::vector<MergedChunk> ordered;
  ordered.reserve(chunks.size());
  for (auto& [place, chunk] : chunks) ordered.push_back(std::move(chunk));
  return ordered;
}

bool ZerosMeetInputs(const PatchLayout& layout, const MergedChunk& merged) {
  const auto& plane = layout.planes[merged.chunk->plane % std::ssize(layout.planes)];
  const int64_t unused = std::ranges::count(plane, PatchLayout::kZero, &PatchLayout::Lane::channel);
  return std::ranges::any_of(merged.weights, [&](const Ints* weights) {
    return weights == nullptr || std::ranges::count(*weights, PatchLayout::kZero) > unused;
  });
}

CellProducts PairChunks(const std::shared_ptr<const PatchLayout>& layout, int64_t merged) {
  CellProducts products{layout, merged};
  std::map<Ints, int64_t> known;
  for (int64_t first = 0; first < std::ssize(layout->slices); first += merged) {
    std::vector<MergedChunk> chunks = MergeChunks(*layout, first, merged);
    for (const MergedChunk& chunk : chunks) products.has_zeros |= ZerosMeetInputs(*layout, chunk);
    if (chunks.size() % 2 != 0) {
      chunks.push_back({nullptr, CellProducts::WeightsChunk(merged)});
      products.has_zeros = true;
    }
    auto& of_phase = products.of_phases.emplace_back();
    for (size_t i = 0; i < chunks.size(); i += 2) {
      Ints key;
      for (const MergedChunk& chunk : std::span(chunks).subspan(i, 2)) {
        for (const Ints* weights : chunk.weights) {
          if (weights != nullptr) key.insert(key.end(), weights->begin(), weights->end());
          key.push_back(PatchLayout::kZero - 1);
        }
      }
      const auto [entry, is_new] = known.emplace(std::move(key), std::ssize(products.weights));
      if (is_new)
        products.weights.insert(products.weights.end(), {chunks[i].weights, chunks[i + 1].weights});
      of_phase.push_back({chunks[i].chunk, chunks[i + 1].chunk, entry->second});
    }
    products.count += std::ssize(of_phase);
  }
  return products;
}

RunLoads LoadsOfBundle(const ConvProblem& problem, const PatchLayout& layout) {
  PatchTile tile;
  tile.SizeRows(layout, problem.loads_channels_last);
  const PatchAxis& width = layout.axes[2];
  const int64_t most = 16 / problem.loaded_bytes;
  const bool along_channels = problem.loads_channels_last;
  const int64_t vector =
      std::gcd(most, along_channels ? layout.input_channels
                                    : std::gcd(width.input, tile.run * width.stride));
  // For each aligned vector, the elements that are used.
  std::map<std::pair<int64_t, int64_t>, std::set<int64_t>> vectors;
  for (int64_t place = 0; place < tile.run; ++place) {
    for (const auto& plane : layout.planes) {
      for (const auto& [channel, residue] : plane) {
        const int64_t offset = place * width.stride + residue + RoundUp(width.input, most);
        const auto [along, across] =
            along_channels ? std::pair(channel, offset) : std::pair(offset, channel);
        if (channel != PatchLayout::kZero) vectors[{across, along / vector}].insert(along);
      }
    }
  }
  RunLoads of_bundle;
  for (const auto& [where, used] : vectors) {
    const int64_t loads = std::popcount(used.size());
    of_bundle.loads += loads;
    of_bundle.registers += std::max(loads, CeilDiv(std::ssize(used) * problem.loaded_bytes, 4));
  }
  return of_bundle;
}

// Where a window is a whole row, each of the eight cells in a run may have an eighth of it.
int64_t RowSharers(const ConvProblem& problem) {
  const ConvEpilogue& epilogue = problem.epilogue;
  const int64_t row = epilogue.sizes[3];
  const auto divides = [](const ConvEpilogue::Sink& sink) {
    return sink.total == nullptr && (sink.per_window[3] == 1 || sink.per_window[3] % 8 == 0);
  };
  return epilogue.window[3] == row && row > 8 && row % (8 * problem.layout.axes[2].phases) == 0 &&
                 std::ranges::all_of(epilogue.sinks, divides)
             ? 8
             : 1;
}

class FormSearch {
 public:
  FormSearch(const ConvShape& conv, const ConvProblem& problem, const DeviceDescription& device)
      : problem_(problem),
        epilogue_(problem.epilogue),
        row_sharers_(RowSharers(problem)),
        most_weights_bytes_(device.architecture().shared_bytes - kLeastPatchBytes) {
    const PatchLayout& least = problem.layout;
    // Larger cells fill an instruction, or give a thread whole vectors of a planar output.
    const int64_t filling = CeilDiv(64, least.output_channels);
    const int64_t widest = std::max<int64_t>(filling, epilogue_.stores_channels_last ? 1 : 2);
    for (int64_t number = 0; number < 12; ++number) {
      const Box extra = {1, 1 + number / 6, 1 + number / 3 % 2, int64_t{1} << number % 3};
      std::array<int64_t, 3> multiples;
      int64_t outputs = 1;
      bool fits = extra[1] * extra[2] <= filling && Volume(extra) <= 2 * widest;
      for (int i = 1; i < 4; ++i) {
        const int64_t phases = least.axes[i - 1].phases;
        const int64_t needed = std::lcm(epilogue_.window[i] / (i == 3 ? row_sharers_ : 1), phases);
        multiples[i - 1] = needed / phases * extra[i];
        outputs *= needed * extra[i];
        fits &= extra[i] == 1 || needed * extra[i] <= std::min<int64_t>(epilogue_.sizes[i], 4);
      }
      fits &= row_sharers_ == 1 || extra[3] == 1;
      if (fits && outputs <= kMostCellOutputs &&
          outputs * least.block_slices() <= 16 * kMostProducts * std::ssize(least.slices))
        TryMerging(std::make_shared<const PatchLayout>(least.WithCells(conv, multiples)));
    }
    TryHoldingWeights(conv);
  }

  std::vector<CellForm> Best(const Region& region) && {
    std::ranges::stable_sort(forms_, {}, &std::pair<double, CellForm>::first);
    std::vector<CellForm> best;
    std::map<std::pair<Box, Box>, int64_t> box_instructions;
    for (auto& [cycles, form] : forms_) {
      if (best.size() == kMostForms) break;
      const auto [of_box, is_new] = box_instructions.try_emplace({form.repeats, form.sharers});
      if (is_new) {
        const ScalarProgram program = ScalarizeHeldBox(region, epilogue_, form, {});
        of_box->second = program.refusal() ? -1 : CountRoundedWork(program);
      }
      if (of_box->second < 0) continue;
      form.instructions = of_box->second * form.sums() / Volume(form.BoxOf(epilogue_.window));
      for (const ConvEpilogue::Sink& sink : epilogue_.sinks) {
        if (!sink.leaves_partials()) continue;
        const int64_t boxes = form.held_channels() / form.BoxOf(epilogue_.window)[0];
        form.total_registers += (sink.total->op == Op::kComposite ? 4 : 1) * boxes *
                                form.BoxOf(sink.per_window)[0] /
                                form.JoinedChannels(epilogue_, sink);
      }
      best.push_back(std::move(form));
    }
    return best;
  }

 private:
  void TryMerging(const std::shared_ptr<const PatchLayout>& layout) {
    CellForm form;
    form.cell = {1, layout->axes[0].phases, layout->axes[1].phases, layout->axes[2].phases};
    form.of_bundle = LoadsOfBundle(problem_, *layout);
    for (int64_t merged = 1; merged <= std::min(Volume(form.cell), kMostSums / 4); ++merged) {
      // They are a box of the last phases.
      int axis = 3;
      int64_t left = merged;
      for (; axis > 1 && left % form.cell[axis] == 0; --axis) left /= form.cell[axis];
      if (form.cell[axis] % left != 0) continue;
      form.products = std::make_shared<const CellProducts>(PairChunks(layout, merged));
      const CellProducts& products = *form.products;
      if (products.count * layout->blocks > kMostProducts ||
          std::ranges::any_of(products.of_phases, std::ranges::empty) ||
          std::ssize(products.weights) * layout->blocks * merged > kMostPieces / 4)
        continue;
      form.unit_cell = form.cell;
      TryColumns(form);
      if (merged == 4 * form.cell[3] && merged == Volume(form.cell) && ReducesOnlyChannels()) {
        CellForm by_rows = form;
        by_rows.quad_takes_rows = true;
        by_rows.unit_cell = {1, 1, 1, form.cell[3]};
        TryColumns(by_rows);
      }
      for (int passed = 1; passed < 3; ++passed) {
        if (form.cell[passed] == 1) continue;
        form.unit_cell[passed] = 1;
        if (epilogue_.window[passed] > 1 || Volume(form.unit_cell) % merged != 0) break;
        TryColumns(form);
      }
    }
  }

  // For a plane whose result is stored by rows. A thread has two channels of pairs of cells.
  void TryHoldingWeights(const ConvShape& conv) {
    constexpr int64_t kChannels = 64;
    constexpr int64_t kMostRegisters = 208;  // For the weights and the sums.
    const PatchLayout& least = problem_.layout;
    const auto& [depth, height, width] = least.axes;
    const Box& window = epilogue_.window;
    const int64_t channels = least.output_channels;
    if (window[0] > 1 || epilogue_.stores_channels_last || channels % 2 != 0 ||
        2 * channels <= kChannels || depth.output > 1 || depth.halo > 0)
      return;
    CellForm form{.columns = kChannels,
                  .parts = channels % (2 * kChannels) == 0 ? 2 : 1,
                  .holds_weights = true};
    // A turn of two rows hides more of the other group's work.
    const int64_t rows =
        std::max(std::lcm(window[2], height.phases), std::min<int64_t>(height.output, 2));
    form.cell =
        form.unit_cell = {1, 1, rows, std::lcm(window[3] / std::gcd(window[3], 2), width.phases)};
    if (Volume(form.cell) > 2 && window[2] == 1) form.unit_cell[2] = 1;
    form.apart = Volume(form.unit_cell);
    form.passes = Volume(form.cell) / form.apart;
    if (depth.phases > 1 || form.apart * kChannels / 2 > kMostSums) return;
    const auto layout = std::make_shared<const PatchLayout>(
        least.WithCells(conv, {1, rows / height.phases, form.cell[3] / width.phases}));
    form.products = std::make_shared<const CellProducts>(PairChunks(layout, 1));
    if (layout->block_bundles != 2 || form.products->has_zeros ||
        form.weights_registers() + form.sums() > kMostRegisters ||
        std::ranges::any_of(form.products->of_phases, std::ranges::empty))
      return;
    form.of_bundle = LoadsOfBundle(problem_, *layout);
    form.repeats = {2, 1, 1, std::gcd(2 * form.cell[3] / window[3], epilogue_.windows(3))};
    forms_.emplace_back(0, form);
  }

  // Threads that share those would each repeat all that follows from the reduction.
  bool ReducesOnlyChannels() const {
    return epilogue_.window[0] > 1 && Volume(epilogue_.window) == epilogue_.window[0] &&
           !epilogue_.has_totals();
  }

  void TryColumns(CellForm form) {
    const int64_t channels = problem_.layout.output_channels;
    form.passes = form.quad_takes_rows ? 1 : Volume(form.cell) / Volume(form.unit_cell);
    form.apart = Volume(form.cell) / form.passes / form.products->merged;
    for (int64_t most = 256; most >= 8; most /= 2) {
      const int64_t columns =
          EvenPart(channels, most, form.products->merged % 2 == 0 && !form.quad_takes_rows ? 4 : 8);
      if (std::exchange(form.columns, columns) == columns || form.sums() > kMostSums ||
          !SizeBox(form))
        continue;
      for (int64_t tiles = 1; tiles <= 8; tiles *= 2) {
        form.parts = CeilDiv(channels, columns * tiles);
        if (form.weights_bytes() > most_weights_bytes_) continue;
        forms_.emplace_back(RoughCycles(form), form);
        break;
      }
    }
  }

  bool SizeBox(CellForm& form) const {
    const int64_t channels = problem_.layout.output_channels;
    const int64_t window = epilogue_.window[0];
    const int64_t held = std::gcd(form.held_channels(), channels);
    const int64_t vector = std::lcm(window, 8);
    form.sharers = {held % window == 0 ? 1 : 4, 1, 1, row_sharers_};
    form.repeats[0] = form.sharers[0] > 1 ? 1 : (held % vector == 0 ? vector : held) / window;
    form.repeats[3] = epilogue_.stores_channels_last || row_sharers_ > 1
                          ? 1
                          : std::gcd(form.cell[3] / epilogue_.window[3], epilogue_.windows(3));
    const auto is_all_or_one = [&](const ConvEpilogue::Sink& sink) {
      return sink.per_window[0] == 1 || sink.per_window[0] == window;
    };
    return form.sharers[0] == 1 ||
           (row_sharers_ == 1 && !form.quad_takes_rows && window == form.columns &&
            window == epilogue_.sizes[0] && std::ranges::all_of(epilogue_.sinks, is_all_or_one));
  }

  // For each position of the result, before there is a tile.
  double RoughCycles(const CellForm& form) const {
    const PatchLayout& layout = form.layout();
    const int64_t units = form.column_tiles() * form.parts;
    const int64_t multiplying =
        units * layout.blocks * form.products->count *
        std::max(form.width() / 2 + form.width() / 16, 16 + form.width() / 4);
    const int64_t gathering =
        form.column_tiles() * layout.blocks * layout.block_bundles * layout.bundle_planes() * 48;
    const int64_t sharing = form.sharers[0] > 1 ? 16 * Volume(form.cell) /
                                                      Volume(epilogue_.window) * epilogue_.window[0]
                                                : 0;
    // A thread that has no neighbours along a row stores single elements.
    const int64_t storing =
        epilogue_.stores_channels_last || form.repeats[3] > 1 || epilogue_.window[3] > 1
            ? 0
            : problem_.stored_bytes * layout.output_channels * Volume(form.cell) /
                  epilogue_.sums->type.elements() / 2;
    return static_cast<double>(multiplying + gathering + storing + sharing +
                               units * form.passes * 40) /
           static_cast<double>(Volume(form.cell));
  }

  const ConvProblem& problem_;
  const ConvEpilogue& epilogue_;
  const int64_t row_sharers_;
  const int64_t most_weights_bytes_;
  std::vector<std::pair<double, CellForm>> forms_;
};

}  // namespace

int64_t CellForm::JoinedChannels(const ConvEpilogue& epilogue,
                                 const ConvEpilogue::Sink& sink) const {
  if (sink.total == nullptr) return 1;
  const int64_t rows = sink.total->result()->type.elements() / epilogue.batch;
  return std::gcd(epilogue.SizesOf(sink)[0] / rows, BoxOf(sink.per_window)[0]);
}

std::vector<CellForm> ChooseCellForms(const Region& region, const ConvShape& conv,
                                      const ConvProblem& problem, const DeviceDescription& device) {
  return FormSearch(conv, problem, device).Best(region);
}

}  // namespace opf
