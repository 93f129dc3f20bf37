// The tables that tell a convolution's main loop what to multiply, and where to leave the sums.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "codegen/conv/kernel.h"
#include "codegen/conv/table_sources.h"
#include "codegen/matmul/tensor_cores.h"

namespace opf {
namespace {

constexpr int64_t kStepSlices = PatchLayout::kStepSlices;
// More take long to compile.
constexpr int64_t kMostUnrolledProducts = 64;

// The slices and steps of one round of each pass.
class MatMulTables {
 public:
  MatMulTables(const PatchLayout& layout, const ConvTiling& tiling)
      : layout_(layout), tiling_(tiling) {
    int64_t k = 0;
    for (const std::vector<PatchLayout::Slice>& slices : layout.slices) {
      AddPhase(slices, k);
      k += RoundUp(layout.blocks * std::ssize(slices), kStepSlices);
    }
  }

  void AddTo(TableSources& sources) const {
    const bool are_few =
        tiling_.passes == 1 && std::ssize(steps_) * kStepSlices * Volume(tiling_.bricks) <=
                                   kMostUnrolledProducts * tiling_.groups;
    absl::SubstituteAndAppend(&sources.members,
                              "  static constexpr int kZeroUnits = $0, kUnrolledSteps = $1;\n"
                              "  static constexpr bool kRefills = $2;\n",
                              reads_zeros_ ? tiling_.zero_units : 0, are_few ? steps_.size() : 1,
                              tiling_.steps > tiling_.stages);
    sources.Add("Step", "StepAt", steps_);
    sources.Add("AlongK", "WeightsAt", weights_);
    sources.Add("u32", "FirstStep", first_steps_);
    sources.Add("u32", "Leftover", leftovers_);
  }

 private:
  int64_t PlaceOf(const PatchLayout::Chunk& chunk, int64_t block, PatchLayout::Term term) const {
    return (term == PatchLayout::Term::kLowImage ? tiling_.part_units : 0) +
           block * layout_.block_bundles * tiling_.bundle_units + tiling_.PlaceOf(chunk);
  }

  // `k` counts slices.
  void AddPhase(const std::vector<PatchLayout::Slice>& slices, int64_t k) {
    const int64_t count = tiling_.round_blocks * std::ssize(slices);
    for (int64_t step = 0; step < count; step += kStepSlices) {
      std::vector<std::string> entries;
      for (int64_t i = step; i < std::min(step + kStepSlices, count); ++i) {
        const auto& [first, second, term] = slices[i % std::ssize(slices)];
        const int64_t block = i / std::ssize(slices);
        const int64_t place = PlaceOf(first, block, term);
        reads_zeros_ |= !second;
        entries.push_back(absl::StrCat(
            place, " | ", second ? PlaceOf(*second, block, term) - place : 0, " << 16"));
      }
      steps_.push_back(absl::StrCat("{{", absl::StrJoin(entries, ", "), "}}"));
      weights_.push_back(absl::Substitute("{$0, $1}", (k + step) * 2 * layout_.lanes(),
                                          count * 2 * layout_.lanes()));
    }
    first_steps_.push_back(std::ssize(steps_));
    leftovers_.push_back(count % kStepSlices);
  }

  const PatchLayout& layout_;
  const ConvTiling& tiling_;
  std::vector<std::string> steps_, weights_;
  Ints first_steps_ = {0}, leftovers_;
  bool reads_zeros_ = false;
};

// The offset of each point of a box, in row-major order, added to each of `offsets`.
Ints Spanned(Ints offsets, const Box& counts, const Box& strides) {
  for (int axis = 0; axis < 4; ++axis) {
    Ints finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < counts[axis]; ++i) finer.push_back(offset + i * strides[axis]);
    }
    offsets = std::move(finer);
  }
  return offsets;
}

void AddBricks(const ConvTiling& tiling, TableSources& sources) {
  const Box& patch = tiling.patch;
  const auto& [image, channel, depth, height, width] = tiling.strides;
  const Box of_places = {patch[1] * patch[2] * patch[3], patch[2] * patch[3], patch[3], 1};
  const Box of_outputs = {image, depth, height, width};
  Box bricks = tiling.bricks;
  Box phases;
  Box of_cells;
  Box in_patch;
  Box staged;
  for (int axis = 0; axis < 4; ++axis) {
    const int64_t brick = tiling.brick_cells()[axis];
    phases[axis] = tiling.outputs[axis] / tiling.cells[axis];
    of_cells[axis] = phases[axis] * of_outputs[axis];
    in_patch[axis] = brick * of_places[axis];
    staged[axis] = brick * of_cells[axis];
  }
  const int shared = tiling.shared_axis;
  bricks[shared] /= tiling.groups;
  absl::SubstituteAndAppend(
      &sources.members, R"(  static constexpr int kBricks = $0, kBrickPitch = $1, kGroupUnits = $2;
  static constexpr int kStagedGroup = $3, kStagedRun = $4, kStagedCell = $5, kStagedChannel = $6;
)",
      Volume(bricks), tiling.brick_pitch(), bricks[shared] * in_patch[shared],
      bricks[shared] * staged[shared],
      tiling.brick == ConvTiling::Brick::kSquare ? of_cells[2] : 8 * of_cells[3], of_cells[3],
      channel);
  sources.Add("u32", "BrickPlace", Spanned({0}, bricks, in_patch));
  sources.Add("u32", "StagedPlace", Spanned(Spanned({0}, bricks, staged), phases, of_outputs));
}

// The tiles that share a patch run together, so it is read from L2.
std::string PlaceSource(const PatchLayout& layout, const ConvTiling& tiling) {
  return absl::Substitute(R"(  static Place At(u32 block) {
$0    return {pass, channel * $1, group, w * $2, h * $3, d * $4, image * $5};
  }
)",
                          DigitsSource("block",
                                       {{"pass", tiling.passes},
                                        {"channel", tiling.column_tiles},
                                        {"group", layout.groups},
                                        {"w", tiling.tiles[3]},
                                        {"h", tiling.tiles[2]},
                                        {"d", tiling.tiles[1]},
                                        {"image", 0}},
                                       4),
                          tiling.columns, tiling.cells[3], tiling.cells[2], tiling.cells[1],
                          tiling.cells[0]);
}

}  // namespace

std::string DigitsSource(std::string_view number, const std::vector<NamedDigit>& digits,
                         int indent) {
  std::vector<std::string> parts;
  int64_t divisor = 1;
  for (const NamedDigit& digit : digits) {
    std::string text = divisor == 1 ? std::string(number) : absl::StrCat(number, " / ", divisor);
    if (&digit != &digits.back()) absl::StrAppend(&text, " % ", digit.count);
    parts.push_back(absl::StrCat(digit.name, " = ", digit.count == 1 ? "0" : text));
    divisor *= digit.count;
  }
  return absl::StrCat(std::string(indent, ' '), "const u32 ", absl::StrJoin(parts, ", "), ";\n");
}

std::string WriteConvTile(const ConvProblem& problem, const ConvTiling& tiling, bool has_weights) {
  const PatchLayout& layout = problem.layout;
  TableSources sources;
  MatMulTables(layout, tiling).AddTo(sources);
  AddBricks(tiling, sources);
  std::string source = absl::Substitute(R"(struct Tile {
  using Operand = $0;
  static constexpr Operands kOperands = Operands::k$1;
  static constexpr bool kIsSplit = $2, kPromotes = $3, kHasWeights = $8;
  static constexpr int kGroups = $4, kPhases = $5, kColumns = $6, kGroupChannels = $7;
)",
                                        layout.dtype, OperandsName(layout.dtype), layout.is_split,
                                        tiling.promotes, tiling.groups, tiling.phases,
                                        tiling.columns, layout.output_channels, has_weights);
  absl::SubstituteAndAppend(
      &source,
      R"(  static constexpr int kRounds = $0, kGathers = $1, kStages = $2;
  static constexpr int kPartUnits = $3, kSharedBytes = $4, kStagedInputs = $5;
)",
      layout.blocks / tiling.round_blocks, tiling.gather_calls, tiling.stages, tiling.part_units,
      tiling.shared_bytes, tiling.shared_bytes - kConvBarrierBytes - problem.epilogue.staged_bytes);
  return absl::StrCat(
      sources.tables, "\n", source, sources.members, PlaceSource(layout, tiling),
      tiling.wgmma ? WgmmaSource(layout.dtype, static_cast<int>(tiling.columns)) : "", "};\n");
}

}  // namespace opf
