// The code that fills a patch. An item is a run of places in each plane of one row, for a few
// bundles.
#include <algorithm>
#include <numeric>

#include "absl/strings/substitute.h"
#include "codegen/conv/kernel.h"

namespace opf {
namespace {

class GatherWriter {
 public:
  GatherWriter(const Region& region, const ConvSchedule& schedule, const PatchLayout& layout,
               const PatchTile& tiling)
      : region_(region),
        image_(schedule.conv->operands[0]),
        layout_(layout),
        tiling_(tiling),
        bundles_(tiling.round_blocks * layout_.block_bundles),
        together_(schedule.problem.loads_channels_last ? std::gcd(bundles_, 8) : 1),
        vector_(std::gcd(layout_.axes[2].input, tiling.run * layout_.axes[2].stride)) {}

  std::string Write(std::string_view while_loading, KernelWriter& writer) && {
    if (!while_loading.empty()) program_.HandOver(std::string(while_loading), DType::kF32, {});
    for (int64_t i = 0; i < tiling_.runs_per_call; ++i) {
      absl::SubstituteAndAppend(&definitions_,
                                "    const u32 item$0 = (call * $1 + $0) * $2 + thread;\n"
                                "    const bool exists$0 = item$0 < $3;\n",
                                i, tiling_.runs_per_call, tiling_.threads(), tiling_.gathered);
      AddItem(absl::StrCat(i));
    }
    const std::vector<Scalar> values = ScalarizeValues(region_, elements_, program_);
    const Scalar zero = program_.Literal(Tensor::Scalar(DType::kF32, 0));
    for (const auto& [put, lanes] : units_) {
      std::vector<Scalar> unit;
      unit.reserve(lanes.size());
      for (const int64_t lane : lanes)
        unit.push_back(lane < 0 ? zero : program_.Select(elements_[lane].mask, values[lane], zero));
      program_.HandOver(put, layout_.dtype, unit);
    }
    return definitions_ + writer.Write(program_, 4);
  }

 private:
  // Each is taken to be in range, which simplifies the indices, and masked where it is not.
  struct Coordinate {
    Index index;
    Scalar inside;
  };

  Coordinate Checked(const std::string& expression, int64_t count) {
    return {program_.Variable(absl::StrCat("(", expression, ")"), count, Varies::kWithinBlock),
            program_.MaskVariable(absl::Substitute("(Unsigned($0) < $1)", expression, count),
                                  Varies::kWithinBlock)};
  }

  void DefineItem(const std::string& i) {
    const auto& [depth, height, width] = layout_.axes;
    const Box& patch = tiling_.patch;
    definitions_ += DigitsSource("item" + i,
                                 {{"near" + i, together_},
                                  {"run" + i, patch[3] / tiling_.run},
                                  {"row" + i, tiling_.gathered_rows()},
                                  {"layer" + i, patch[1]},
                                  {"own_image" + i, patch[0]},
                                  {"row_residue" + i, height.residues},
                                  {"layer_residue" + i, depth.residues},
                                  {"far" + i, bundles_ / together_ / tiling_.run_bundles}},
                                 4);
    const auto input = [&](const PatchAxis& axis, std::string_view name, std::string_view own) {
      absl::SubstituteAndAppend(
          &definitions_,
          "    const Index $1$0 = Index(at.$1 + $2$0) * $3 + Index($2_residue$0) * $4 + $5;\n", i,
          name, own, axis.stride, axis.residue_step,
          axis.first_shift * axis.stride + axis.first_residue);
    };
    input(depth, "d", "layer");
    input(height, "h", "row");
    absl::SubstituteAndAppend(&definitions_,
                              R"(    const Index w$0 = Index(at.w / $1 + run$0) * $2 + $3;
    const Index image$0 = at.image + own_image$0, bundle$0 = round * $4 + far$0 * $5 + near$0;
)",
                              i, tiling_.run, tiling_.run * width.stride / vector_,
                              (width.first_shift - tiling_.lead) * width.stride / vector_, bundles_,
                              together_ * tiling_.run_bundles);
    absl::SubstituteAndAppend(
        &definitions_,
        R"(    uint4* unit$0 = patch + (far$0 * $1 + near$0) * $2 + (layer_residue$0 * $3 + row_residue$0) * $4 +
        ((own_image$0 * $5 + layer$0) * $6 + row$0) * $7 + run$0 * $8;
)",
        i, together_ * tiling_.run_bundles, tiling_.bundle_units, height.residues,
        std::ssize(layout_.planes) * Volume(patch), patch[1], patch[2], patch[3], tiling_.run);
  }

  void AddItem(const std::string& i) {
    DefineItem(i);
    const auto& [depth, height, width] = layout_.axes;
    const Coordinate d = Checked("d" + i, depth.input);
    const Coordinate h = Checked("h" + i, height.input);
    Scalar has_row = program_.MaskVariable(absl::Substitute("(exists$0 && image$0 < extent)", i),
                                           Varies::kWithExtent);
    has_row = program_.Both(program_.Both(has_row, d.inside), h.inside);
    const Index group =
        program_.Variable("image" + i, layout_.batch, Varies::kWithExtent) * layout_.groups +
        program_.Variable("Index(at.group)", layout_.groups, Varies::kWithinBlock);
    for (int64_t unit = 0; unit < tiling_.run_bundles * std::ssize(layout_.planes); ++unit) {
      const int64_t bundle = unit / std::ssize(layout_.planes);
      const int64_t plane = unit % std::ssize(layout_.planes);
      Ints lanes;
      for (int64_t place = 0; place < tiling_.run; ++place) {
        for (const auto& [channel, residue] : layout_.planes[plane]) {
          lanes.push_back(channel == PatchLayout::kZero ? channel : std::ssize(elements_));
          if (channel == PatchLayout::kZero) continue;
          // Offsets count whole vectors, so that the lanes of one have the same mask.
          const int64_t offset = place * width.stride + residue;
          const int64_t in_vector = FloorMod(offset, vector_);
          const Coordinate w = Checked(absl::StrCat("w", i, " + ", (offset - in_vector) / vector_),
                                       width.input / vector_);
          const Coordinate c = Channel(i, bundle, channel);
          const Index row =
              ((group * layout_.input_channels + c.index) * depth.input + d.index) * height.input +
              h.index;
          elements_.push_back({image_, row * width.input + w.index * vector_ + in_vector,
                               program_.Both(program_.Both(has_row, w.inside), c.inside)});
        }
      }
      units_.emplace_back(
          absl::Substitute("Put<Tile>{unit$0 + $1, exists$0, splitter}", i,
                           bundle * tiling_.bundle_units + plane * Volume(tiling_.patch)),
          lanes);
    }
  }

  // `later` counts bundles from the item's first.
  Coordinate Channel(const std::string& i, int64_t later, int64_t in_bundle) {
    const int64_t size = layout_.bundle_channels;
    const int64_t count = CeilDiv(layout_.input_channels - in_bundle, size) - later;
    if (count <= 0) return {{}, program_.Below({}, 0)};
    Coordinate first = Checked("bundle" + i, count);
    if (count + later == layout_.blocks * layout_.block_bundles) first.inside = kAlways;
    return {(first.index + later) * size + in_bundle, first.inside};
  }

  const Region& region_;
  const Value* image_;
  const PatchLayout& layout_;
  const PatchTile& tiling_;
  const int64_t bundles_;
  const int64_t together_;  // The bundles that neighbouring threads take.
  const int64_t vector_;    // The elements along the width that are aligned together.
  ScalarProgram program_;
  std::string definitions_;
  std::vector<Element> elements_;
  std::vector<std::pair<std::string, Ints>> units_;  // Whom to hand which elements.
};

}  // namespace

std::string WriteGather(const Region& region, const ConvSchedule& schedule,
                        const PatchLayout& layout, const PatchTile& tiling, KernelWriter& writer,
                        std::string_view while_loading) {
  return GatherWriter(region, schedule, layout, tiling).Write(while_loading, writer);
}

}  // namespace opf
