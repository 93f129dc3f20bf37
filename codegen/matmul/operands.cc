#include "codegen/matmul/operands.h"

#include <algorithm>
#include <numeric>

#include "codegen/matmul/conv_parts.h"
#include "codegen/matmul/im2col.h"
#include "codegen/scalar/strided_operand.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

struct OperandMap {
  TensorMap map;
  std::vector<IndexMap> views;
  bool is_scattered = false;
};

std::optional<OperandMap> MapThrough(const Node& gemm, int operand, std::vector<IndexMap> views,
                                     const PassOptions& options) {
  const Value* value = gemm.operands[operand];
  const std::optional<Strides> strides = StridesThrough(value, views);
  if (!strides || strides->column != 1) return std::nullopt;
  const Ints sizes = value->type.sizes();
  TensorMap map{.dtype = value->dtype(),
                .matrices = sizes[0],
                .rows = sizes[1],
                .columns = sizes[2],
                .offset = strides->offset};
  map.pitch = map.rows == 1 ? map.columns : strides->row;
  map.matrix_stride = map.matrices == 1 ? map.columns : strides->matrix;
  const int64_t common = std::gcd(map.offset, std::gcd(map.pitch, map.matrix_stride));
  const bool is_scattered = strides->is_scattered || map.matrix_stride == 0;
  // TMA counts a matrix's start in 31 bits.
  const bool may_scatter = gemm.op == Op::kGemm && options.uses_wgmma() &&
                           BeforeViews(value)->type.bytes() / kTileAlignment <= INT32_MAX;
  if (common * ByteWidth(map.dtype) % kTileAlignment != 0 || map.pitch == 0 ||
      (is_scattered && !may_scatter))
    return std::nullopt;
  return OperandMap{map, std::move(views), is_scattered};
}

// False if a row of the map would reach across a gap.
bool SkipGaps(RowSpacing spacing, TensorMap& map) {
  const auto [width, pitch] = spacing;
  if (map.windows) return std::exchange(map.pitch, pitch) == width;
  const bool is_cut = map.matrices == 1 || map.matrix_stride < width;
  const int64_t reach = map.columns + (is_cut ? (map.matrices - 1) * map.matrix_stride : 0);
  if (map.offset % width + reach > width || map.pitch % width != 0 ||
      (!is_cut && map.matrix_stride % width != 0))
    return false;
  for (int64_t* elements : {&map.offset, &map.pitch, &map.matrix_stride})
    *elements += *elements / width * (pitch - width);
  return true;
}

bool SkipGapsOfInput(const Region& region, OperandMap& mapped) {
  const auto gaps = region.input_spacings.find(mapped.map.argument);
  return gaps == region.input_spacings.end() ||
         (!mapped.is_scattered && SkipGaps(gaps->second, mapped.map));
}

// The operands that are matrices, in the order of GemmOperands::maps.
Ints MatrixOperands(const Node& gemm) {
  if (gemm.op == Op::kSplitFp16Gemm) return {2, 3, 0, 1};
  return Range(0, gemm.op == Op::kSplitTf32Gemm ? 3 : 2);
}

std::optional<WindowMatrix> WindowsOf(const Node& gemm, int64_t operand,
                                      const PassOptions& options) {
  if (operand == 0 && gemm.op == Op::kPartsGemm)
    return WindowMatrix{WindowsOfPart(gemm.operands[0]->type.sizes(), gemm.parts()), 0};
  if (operand != 0 || (gemm.op != Op::kGemm && gemm.op != Op::kSplitTf32Gemm) ||
      !options.uses_wgmma())
    return std::nullopt;
  return AsWindowMatrix(gemm.operands[0]);
}

// What A follows from, element for element: an input of the region, or another GEMM.
struct Source {
  const Value* value;
  std::vector<IndexMap> views;
};

bool FollowsGemm(const Region& region, const Value* value) {
  return WalkProducers(value, INT32_MAX, [&](const Node& node) {
           if (std::ranges::count(region.nodes, &node) == 0) return Visit::kStop;
           return IsGemm(node.op) ? Visit::kFound : Visit::kFollow;
         }).found != nullptr;
}

std::optional<Source> SourceOfA(const Region& region, const Node& gemm,
                                const PassOptions& options) {
  Source source{gemm.operands[0]};
  if (gemm.op != Op::kGemm || !IsHalf(source.value->dtype()) || !options.uses_wgmma() ||
      options.checks_fp16_range)
    return std::nullopt;
  while (region.InputIndex(source.value) < 0 && !IsGemm(source.value->producer->op)) {
    const Node& node = *source.value->producer;
    if (IsView(node.op)) source.views.push_back(ViewMap(node));
    if (!IsView(node.op) && !IsElementwise(node.op)) return std::nullopt;
    // Beside a GEMM's result, an input of the same size is a residual.
    source.value = std::ranges::max(node.operands, {}, [&](const Value* any) {
      const Value* whole = region.BeforeViews(any);
      return std::pair(whole->type.elements(), FollowsGemm(region, whole));
    });
    if (!IsView(node.op) && source.value->type.elements() != node.result()->type.elements())
      return std::nullopt;
  }
  return source;
}

std::optional<OperandMap> MapStored(const Region& region, const Node& gemm, int operand,
                                    const PassOptions& options) {
  const Value* value = gemm.operands[operand];
  const std::optional<StoredOperand> stored = FindStored(region, value);
  if (!stored || stored->views > GemmReadableViews(gemm, operand, options)) return std::nullopt;
  std::optional<OperandMap> mapped;
  if (const std::optional<WindowMatrix> windows = WindowsOf(gemm, operand, options)) {
    const Ints sizes = gemm.result()->type.sizes();
    const int64_t groups = gemm.op == Op::kPartsGemm ? gemm.parts().groups : 1;
    mapped = OperandMap{{.dtype = value->dtype(),
                         .matrices = sizes[0],
                         .rows = sizes[1],
                         .columns = gemm.operands[1]->shape()[2].constant(),
                         .offset = windows->first_channel,
                         .pitch = windows->windows.image.back() * groups + windows->spare_channels,
                         .windows = windows->windows}};
  } else {
    mapped = MapThrough(gemm, operand, ViewMaps(value, stored->views), options);
  }
  if (mapped) mapped->map.argument = stored->argument;
  return mapped;
}

// A block holds whole rows of the first one's input and of the second one's result.
bool SuitsChain(const Node& inner, const Node& outer, const std::vector<IndexMap>& views) {
  const Value* a = outer.operands[0];
  const std::optional<Strides> strides = StridesThrough(a, views);
  const Ints sizes = a->type.sizes();
  return (inner.op == Op::kNormedGemm || (inner.op == Op::kGemm && inner.operands.size() == 2)) &&
         outer.operands.size() == 2 && sizes[0] == 1 && inner.operands[0]->dtype() == a->dtype() &&
         inner.result()->shape() == a->shape() && strides && strides->offset == 0 &&
         strides->row == sizes[2] && strides->column == 1 &&
         inner.operands[0]->type.sizes()[2] <= kMostChainedColumns &&
         outer.result()->type.sizes()[2] <= kMostChainedColumns;
}

// In the order of GemmOperands::maps.
std::vector<std::optional<OperandMap>> MapMatrices(const Region& region, const Node& gemm,
                                                   const PassOptions& options,
                                                   GemmOperands& operands) {
  std::vector<std::optional<OperandMap>> all;
  for (const int64_t operand : MatrixOperands(gemm))
    all.push_back(MapStored(region, gemm, static_cast<int>(operand), options));
  if (FindStored(region, gemm.operands[0])) return all;
  std::optional<Source> source = SourceOfA(region, gemm, options);
  if (!source) return all;
  operands.is_a_computed = true;
  if (const int input = region.InputIndex(source->value); input >= 0) {
    all[0] = MapThrough(gemm, 0, std::move(source->views), options);
    if (all[0]) all[0]->map.argument = input;
    if (all[0] && (all[0]->is_scattered || source->value->dtype() != all[0]->map.dtype))
      all[0].reset();
  } else if (SuitsChain(*source->value->producer, gemm, source->views)) {
    operands.inner = source->value->producer;
    all[0] = MapStored(region, *operands.inner, 0, options);
    all.push_back(MapStored(region, *operands.inner, 1, options));
    if (all[0] && all[0]->map.windows) all[0].reset();
  }
  return all;
}

// An input like A that the work in front of `gemm` reads.
std::optional<int> FindResidualOfA(const Region& region, const Node& gemm) {
  const Value* a = gemm.operands[0];
  std::optional<int> found;
  WalkProducers(a, INT32_MAX, [&](const Node& node) {
    if (IsGemm(node.op) || std::ranges::count(region.nodes, &node) == 0) return Visit::kStop;
    for (const Value* operand : node.operands) {
      const int input = region.InputIndex(operand);
      if (input >= 0 && operand->dtype() == a->dtype() &&
          operand->type.elements() == a->type.elements())
        found = input;
    }
    return Visit::kFollow;
  });
  return found;
}

// False if gaps lie within their rows, or if shared memory would have no room for the boxes.
bool MapChainBoxes(const Region& region, const Node& gemm, GemmOperands& operands) {
  constexpr int64_t kMostInnerDepth = 128;
  const Value* a = gemm.operands[0];
  const Ints sizes = a->type.sizes();
  const auto like_a = [&](size_t argument, std::optional<int64_t> pitch) {
    return TensorMap{.argument = static_cast<int>(argument),
                     .dtype = a->dtype(),
                     .matrices = 1,
                     .rows = sizes[1],
                     .columns = sizes[2],
                     .matrix_stride = sizes[1] * pitch.value_or(0),
                     .pitch = pitch.value_or(0),
                     .box_rows = 16};
  };
  if (const std::optional<int> input = FindResidualOfA(region, gemm))
    operands.residual_of_a = like_a(*input, PitchOfRows(region.input_spacings, *input, sizes[2]));
  if (const size_t last = region.outputs.size() - 1;
      last > 0 && BeforeReshapes(region.outputs[last]) == BeforeReshapes(a))
    operands.stored_a =
        like_a(region.inputs.size() + last, PitchOfRows(region.spacings, last, sizes[2]));
  const auto fits = [&](const std::optional<TensorMap>& map) {
    return !map || (map->pitch > 0 && operands.maps[0].columns <= kMostInnerDepth);
  };
  return fits(operands.residual_of_a) && fits(operands.stored_a);
}

// Those besides the matrices. False unless all are stored, and without gaps.
bool FindSideInputs(const Region& region, const Node& gemm, GemmOperands& operands) {
  const auto is_dense = [&](int input) {
    return input >= 0 && !region.input_spacings.contains(input);
  };
  if (const Node& first = operands.inner != nullptr ? *operands.inner : gemm;
      first.op == Op::kNormedGemm) {
    operands.statistics = first.operands[2]->producer;
    if (operands.statistics->operands.size() == 2)
      operands.run_sums = region.InputIndex(operands.statistics->operands[1]);
    if (first.operands.size() == 4) operands.totals = region.InputIndex(first.operands[3]);
    return (!operands.totals || is_dense(*operands.totals)) &&
           (!operands.run_sums || is_dense(*operands.run_sums));
  }
  if (gemm.op == Op::kGemm && gemm.operands.size() == 3) {
    operands.matrices_of_b = region.InputIndex(gemm.operands[2]);
    return is_dense(*operands.matrices_of_b);
  }
  for (const Value* scaling : std::span(gemm.operands).subspan(MatrixOperands(gemm).size())) {
    if (gemm.op == Op::kPackedMatMul && IsLiteral(scaling)) continue;
    if (!is_dense(operands.scalings.emplace_back(region.InputIndex(scaling)))) return false;
  }
  return true;
}

}  // namespace

bool ReadsWindows(const Value* a, const PassOptions& options) {
  return options.uses_wgmma() && AsWindowMatrix(a);
}

int GemmReadableViews(const Node& gemm, int operand, const PassOptions& options) {
  if (const std::optional<WindowMatrix> windows = WindowsOf(gemm, operand, options))
    return windows->nodes;
  if (operand >= std::ssize(MatrixOperands(gemm))) return 0;
  return MostReadableViews(gemm.operands[operand], [&](int views) {
    return MapThrough(gemm, operand, ViewMaps(gemm.operands[operand], views), options).has_value();
  });
}

std::optional<int64_t> PitchOfRows(const std::map<size_t, RowSpacing>& spacings, size_t number,
                                   int64_t columns) {
  const auto found = spacings.find(number);
  if (found == spacings.end()) return columns;
  return found->second.width == columns ? std::optional(found->second.pitch) : std::nullopt;
}

std::optional<TensorMap> MapStoredOperand(const Region& region, const Node& gemm, int operand,
                                          const PassOptions& options) {
  std::optional<OperandMap> mapped = MapStored(region, gemm, operand, options);
  if (!mapped || mapped->is_scattered || !SkipGapsOfInput(region, *mapped)) return std::nullopt;
  return mapped->map;
}

std::optional<GemmOperands> MapOperands(const Region& region, const Node& gemm,
                                        const PassOptions& options) {
  GemmOperands operands;
  for (std::optional<OperandMap>& mapped : MapMatrices(region, gemm, options, operands)) {
    if (!mapped || !SkipGapsOfInput(region, *mapped)) return std::nullopt;
    if (const size_t side = operands.maps.size(); side < operands.views.size()) {
      operands.views[side] = std::move(mapped->views);
      operands.is_scattered[side] = mapped->is_scattered;
    }
    operands.maps.push_back(mapped->map);
  }
  if (operands.inner != nullptr && !MapChainBoxes(region, gemm, operands)) return std::nullopt;
  if (gemm.op == Op::kPartsGemm) operands.parts = &gemm.parts();
  return FindSideInputs(region, gemm, operands) ? std::optional(operands) : std::nullopt;
}

}  // namespace opf
