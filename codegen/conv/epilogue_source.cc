// The code that takes a tile's sums from shared memory to the outputs.
#include <algorithm>

#include "absl/strings/substitute.h"
#include "codegen/conv/kernel.h"
#include "codegen/conv/plane_totals.h"

namespace opf {
namespace {

using Partials = PlaneTotals::Partials;

Ints ChannelsInBox(const ConvEpilogue& epilogue, const ConvTiling& tiling) {
  Ints shares;
  for (const ConvEpilogue::Sink& sink : epilogue.sinks)
    shares.push_back(sink.per_window[0] * tiling.repeats[0]);
  return shares;
}

class EpilogueWriter {
 public:
  EpilogueWriter(const Region& region, const ConvProblem& problem, const ConvTiling& tiling)
      : region_(region),
        layout_(problem.layout),
        epilogue_(problem.epilogue),
        tiling_(tiling),
        tiles_(tiling.tiles[1] * tiling.tiles[2] * tiling.tiles[3] * tiling.passes),
        totals_(epilogue_, tiles_, ChannelsInBox(epilogue_, tiling),
                Ints(epilogue_.sinks.size(), 1)) {}

  std::string Lambda(KernelWriter& writer) const {
    constexpr int64_t kUnrolledInstructions = 600;
    const int64_t per_box = epilogue_.instructions * Volume(tiling_.repeats);
    const int64_t unroll = std::clamp<int64_t>(kUnrolledInstructions / per_box, 1, 8);
    const int64_t row_threads = tiling_.threads() / tiling_.item_threads;
    const int64_t item_turns = CeilDiv(tiling_.items, tiling_.item_threads);
    const bool last = epilogue_.stores_channels_last;
    std::string source = absl::Substitute(
        R"(  const auto epilogue = [&](const Place& at, f32* in$0, const u8* staged) {
$8$1    ForEach<$2, $3, $4>(first_c, [&](u32 own_c, bool has_c) {
      const Index in_tile_c = own_c, in_group = at.channel / $5 + own_c, c = at.group * $6 + in_group;
      has_c &= $7;
)",
        region_.inputs.size(),
        DigitsSource("threadIdx.x",
                     last ? std::vector<NamedDigit>{{"first_c", row_threads},
                                                    {"first_item", tiling_.item_threads}}
                          : std::vector<NamedDigit>{{"first_item", tiling_.item_threads},
                                                    {"first_c", row_threads}},
                     4),
        tiling_.rows, row_threads, std::max<int64_t>(unroll / item_turns, 1), BoxSize(0),
        layout_.output_channels / BoxSize(0),
        layout_.output_channels % tiling_.columns == 0
            ? "true"
            : absl::StrCat("in_group < ", layout_.output_channels / BoxSize(0)),
        StagedPointers(region_, epilogue_));
    for (const Partials& p : totals_.partials())
      absl::SubstituteAndAppend(&source, "      $0 total$1[$2];\n", p.type, p.output, p.share);
    absl::SubstituteAndAppend(
        &source,
        "      ForEach<$0, $1, $2>(first_item, [&](u32 item, bool has_item) {\n$3$4      });\n$5",
        tiling_.items, tiling_.item_threads, unroll, ItemSource(),
        writer.Write(
            epilogue_.Scalarize(region_, tiling_.repeats, tiling_.strides, tiling_.collected), 8),
        RunsSource());
    for (const Partials& p : totals_.partials()) {
      for (int64_t i = 0; i < p.share; ++i) {
        absl::SubstituteAndAppend(
            &source, "      Leave<$0>(total$1[$2], $3 + (c * $4 + $2) * $5 + $6, has_c);\n",
            tiling_.item_threads, p.output, i, totals_.Source(p, "at.image"), p.share, tiles_,
            TileNumber());
      }
    }
    return source + "    });\n  };\n";
  }

  std::string Finisher(KernelCall& call) const { return totals_.Finisher(call); }

 private:
  int64_t BoxSize(int axis) const { return epilogue_.window[axis] * tiling_.repeats[axis]; }

  // Within its image.
  std::string TileNumber() const {
    return absl::Substitute("blockIdx.x / $0 % $1 * $2 + at.pass",
                            tiling_.passes * tiling_.column_tiles * layout_.groups,
                            tiles_ / tiling_.passes, tiling_.passes);
  }

  // From one box of a tile to the next, in boxes.
  int64_t Spacing(int axis) const {
    return axis <= tiling_.single_phase_axes ? layout_.axes[axis - 1].phases : 1;
  }

  // The number of the tile's first box along a spatial axis.
  std::string FirstBox(int axis) const {
    const std::string first = absl::Substitute("at.$0 * $1 / $2", std::string(1, "cdhw"[axis]),
                                               layout_.axes[axis - 1].phases, BoxSize(axis));
    int64_t later_passes = 1;
    for (int i = axis + 1; i < 4; ++i) later_passes *= Spacing(i);
    return Spacing(axis) == 1
               ? first
               : absl::Substitute("$0 + at.pass / $1 % $2", first, later_passes, Spacing(axis));
  }

  // The elements of the collected output in a box.
  int64_t ShareOf(int axis) const {
    return epilogue_.sinks[tiling_.collected.sink].per_window[axis] * tiling_.repeats[axis];
  }

  std::string CollectedSource() const {
    return absl::Substitute("reinterpret_cast<$0*>(in$1 + $2)",
                            region_.outputs[tiling_.collected.sink]->dtype(), region_.inputs.size(),
                            tiling_.staged_floats);
  }

  // Stores the runs that all threads have just collected.
  std::string RunsSource() const {
    const Collected& collected = tiling_.collected;
    if (collected.sink < 0) return {};
    const Box sizes = epilogue_.SizesOf(epilogue_.sinks[collected.sink]);
    const int64_t channels = tiling_.threads() / tiling_.item_threads * ShareOf(0);
    std::string source = absl::Substitute(
        "      StoreRuns<$0, $1, $2>($3, out$4, [&](u32 run) {\n$5", channels * collected.runs,
        collected.pitch, tiling_.threads(), CollectedSource(), collected.sink,
        DigitsSource("run",
                     {{"own_h", collected.joins_rows ? 1 : collected.extents[2]},
                      {"own_d", collected.extents[1]},
                      {"own_image", collected.extents[0]},
                      {"own_channel", channels}},
                     8));
    absl::SubstituteAndAppend(
        &source,
        R"(        const Index in_tile = (own_c - first_c) * $0 + own_channel, channel = at.channel / $1 * $0 + in_tile;
        const Index image = at.image + own_image, w = ($2) * $3;
        const Index d = ($4) * $5 + own_d * $6, h = ($7) * $8 + own_h * $9;
)",
        ShareOf(0), BoxSize(0), FirstBox(3), ShareOf(3), FirstBox(1), ShareOf(1), Spacing(1),
        FirstBox(2), ShareOf(2), Spacing(2));
    const auto left = [&](int axis) {
      return absl::Substitute("Min<Index>($0, $1 - $2)", collected.extents[axis], sizes[axis],
                              std::string(1, "cdhw"[axis]));
    };
    absl::SubstituteAndAppend(
        &source,
        R"(        const bool exists = (in_tile < $0) & (channel < $1) & (image < extent) & (d < $2) & (h < $3);
        const Index row = (((image * $4 + Index(at.group)) * $1 + channel) * $2 + d) * $3 + h;
        return Run{row * $5 + w, exists ? int($6) : 0};
      });
)",
        tiling_.rows * ShareOf(0), sizes[0] / layout_.groups, sizes[1], sizes[2], layout_.groups,
        sizes[3], collected.joins_rows ? absl::StrCat(left(2), " * ", sizes[3]) : left(3));
    return source;
  }

  // Finds the item's box, and returns if there is none.
  std::string ItemSource() const {
    std::vector<NamedDigit> digits;
    std::string coordinates =
        "        const Index in_tile_image = own_image, image = at.image + own_image;\n";
    std::string exists =
        tiling_.cells[0] == 1 ? "has_c & has_item" : "has_c & has_item & (image < extent)";
    for (int i = 3; i > 0; --i) {
      const std::string name(1, "cdhw"[i]);
      const int64_t phases = layout_.axes[i - 1].phases;
      digits.push_back({"own_" + name, tiling_.outputs[i] / BoxSize(i)});
      absl::SubstituteAndAppend(
          &coordinates,
          "        const Index in_tile_$0 = own_$0, first_$0 = $1, $0 = first_$0 + own_$0 * $2;\n",
          name, FirstBox(i), Spacing(i));
      const int64_t count = epilogue_.sizes[i] / BoxSize(i);
      if (tiling_.tiles[i] * tiling_.cells[i] * phases / BoxSize(i) > count)
        absl::SubstituteAndAppend(&exists, " & ($0 < $1)", name, count);
    }
    digits.push_back({"own_image", tiling_.cells[0]});
    if (const Collected& collected = tiling_.collected; collected.sink >= 0) {
      absl::SubstituteAndAppend(&coordinates, "        auto* out$0 = $1 + first_c * $2;\n",
                                collected.sink, CollectedSource(),
                                ShareOf(0) * collected.runs * collected.pitch);
    }
    return absl::StrCat(DigitsSource("item", digits, 8), coordinates, "        if (!(", exists,
                        ")) return;\n");
  }

  const Region& region_;
  const PatchLayout& layout_;
  const ConvEpilogue& epilogue_;
  const ConvTiling& tiling_;
  const int64_t tiles_;  // That share a channel of an image.
  const PlaneTotals totals_;
};

}  // namespace

std::string WriteStaging(const Region& region, const ConvEpilogue& epilogue, KernelCall& call) {
  std::string source = "  const auto stage = [&](u8* staged) {\n";
  for (const auto& [input, place] : epilogue.staged_inputs) {
    absl::SubstituteAndAppend(&source, "    StageInput<$0, $1>(in$2, staged + $3);\n",
                              region.inputs[input]->type.bytes(), call.threads, input, place);
    call.guards.push_back({Guard::Kind::kAligned, 4, input});
  }
  return source + "  };\n";
}

std::string StagedPointers(const Region& region, const ConvEpilogue& epilogue) {
  std::string source;
  for (const auto& [input, place] : epilogue.staged_inputs) {
    absl::SubstituteAndAppend(&source,
                              "    const auto* in$0 = reinterpret_cast<const $1*>(staged + $2);\n",
                              input, region.inputs[input]->dtype(), place);
  }
  return source;
}

EpilogueSource WriteEpilogue(const Region& region, const ConvProblem& problem,
                             const ConvTiling& tiling, KernelWriter& writer, KernelCall& call) {
  const EpilogueWriter epilogue(region, problem, tiling);
  return {epilogue.Lambda(writer), epilogue.Finisher(call)};
}

}  // namespace opf
