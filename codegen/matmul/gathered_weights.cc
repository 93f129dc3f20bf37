#include "codegen/matmul/gathered_weights.h"

#include <algorithm>

#include "codegen/matmul/choice.h"
#include "codegen/matmul/lowering.h"
#include "codegen/quantized/packed_weights.h"
#include "ir/graph/infer.h"
#include "ir/graph/walk.h"

namespace opf {
namespace {

// With more, a batched matmul has work enough for each matrix that is copied.
constexpr int64_t kMostRowsOfMatrix = 15;

// [matrices, n, k]
struct Matrices {
  Expr all;
  std::optional<PackedWeights> packed;

  // Those with these numbers, or all.
  Expr Read(std::optional<Expr> numbers) const {
    if (!packed) return numbers ? Take(all, {*numbers}) : all;
    const Dim count = numbers ? numbers->dim(0) : all.dim(0);
    const auto rows_of = [&](Expr part) -> Value* {
      if (!numbers || part.rank() == 0) return part;
      const Expr own = Take(Reshape(part, {all.dim(0), all.dim(1), part.dim(1)}), {*numbers});
      return Reshape(own, {count * all.dim(1), part.dim(1)});
    };
    Builder& builder = all.builder();
    const Node& unpack = builder.EmitNode(
        Op::kUnpack,
        {rows_of(packed->words), rows_of(packed->scales), rows_of(packed->zero_points)}, {},
        {{all.dtype(), {count * all.dim(1), all.dim(2)}}});
    return Reshape(builder.Wrap(unpack.result()), {count, all.dim(1), all.dim(2)});
  }
};

Expr SumsInPlace(Expr rows, Expr numbers, const Matrices& matrices) {
  const DType wide = Widened(rows.dtype());
  const Expr x = Reshape(Convert(rows, wide), {rows.dim(0), 1, rows.dim(1)});
  return Reduce(Op::kReduceSum, Convert(matrices.Read(numbers), wide) * x, {2});
}

// The rows in the order of their matrices, with each matrix's filled up to whole tiles.
struct Tiles {
  Expr matrices;  // [tiles]
  Expr rows;      // [tiles, height]. What fills a tile up is any row.
  Expr places;    // Of each row among those.
};

// It shows that a Take needs no check, for which a run would wait.
Expr ClampedBelow(Expr index, int64_t count) {
  return Apply(Op::kMin, Apply(Op::kMax, index, 0), static_cast<double>(count - 1));
}

Tiles SortIntoTiles(Expr numbers, int64_t matrices, int64_t height) {
  Builder& builder = numbers.builder();
  const int64_t rows = numbers.dim(0).constant();
  const int64_t tiles = (rows + matrices * (height - 1)) / height;
  const Expr each = builder.Iota({matrices});
  const Expr down = Reshape(each, {matrices, 1});
  const auto sum_where = [](Expr condition, Expr terms) {
    const Expr sums = Reduce(Op::kReduceSum, Where(condition, terms, terms.Literal(0)), {1});
    return Reshape(sums, {sums.dim(0)});
  };
  const auto sums_before = [&](Expr terms) {
    return sum_where(Apply(Op::kLess, each, down), terms);
  };
  const Expr one = each.Literal(1);
  const Expr counts = sum_where(Apply(Op::kEqual, numbers, down), one);
  const auto whole = static_cast<double>(height);
  const Expr first_tiles = sums_before((counts + (whole - 1)) / whole);
  // How much further a matrix's rows lie in the tiles than in the sorted order.
  const Expr shifts = first_tiles * whole - sums_before(counts);
  const Expr tile = builder.Iota({tiles, 1});
  const Expr of_tiles =
      ClampedBelow(sum_where(Apply(Op::kLessOrEqual, first_tiles, tile), one) - 1, matrices);
  const Expr order = TopK(Cast(numbers, DType::kI32), rows, /*largest=*/false);
  const Expr sorted = builder.Iota({tiles, height}) - Reshape(Take(shifts, {of_tiles}), {tiles, 1});
  const Expr ranks = TopK(Cast(order, DType::kI32), rows, /*largest=*/false);
  return {of_tiles, Take(order, {ClampedBelow(sorted, rows)}),
          ClampedBelow(ranks + Take(shifts, {numbers}), tiles * height)};
}

Expr GroupedSums(Rewriter& r, Expr rows, Expr numbers, const Matrices& matrices) {
  const int64_t count = matrices.all.dim(0).constant();
  const bool gemm_gathers = IsHalf(rows.dtype()) && r.options().PicksGenerated(r.node().origins) &&
                            rows.dim(1).constant() * ByteWidth(rows.dtype()) % kTileAlignment == 0;
  // Otherwise each tile gets a copy of its matrix, so there must be few tiles.
  const int64_t height = std::clamp<int64_t>(PowerOfTwoAtLeast(rows.dim(0).constant() / count), 16,
                                             gemm_gathers ? 128 : INT32_MAX);
  const Tiles tiles = SortIntoTiles(numbers, count, height);
  const Expr a = Take(rows, {tiles.rows});
  const attr::MatMul attributes{.transpose_b = true};
  const Expr sums =
      gemm_gathers
          ? r.Emit(Op::kGemm, {a, matrices.Read({}), Cast(tiles.matrices, DType::kI32)}, attributes)
          : r.Emit(Op::kMatMul, {a, matrices.Read(tiles.matrices)}, attributes);
  // A scale or a bias may bring a sum back into the range of 16 bits.
  const bool is_final = r.node().matmul().alpha == 1 && r.node().operands.size() == 2;
  const Expr stored = is_final ? Convert(sums, r.root().dtype()) : sums;
  const Expr flat = Reshape(stored, {sums.dim(0) * height, sums.dim(2)});
  return Convert(Take(flat, {tiles.places}), Widened(rows.dtype()));
}

Replacement GatherWeights(Rewriter& r) {
  const Node& node = r.node();
  const Node& take = *BeforeReshapes(node.operands[1])->producer;
  if (take.op != Op::kTake || take.take().axis != 0 || take.operands.size() != 2) return {};
  const Expr stored = r.Wrap(take.operands[0]);
  const Expr b = r.operand(1);
  const MatMulShape shape = MeasureMatMul(node);
  if (stored.rank() != 3 || stored.dim(0) == 1 || stored.dim(1) != b.dim(-2) ||
      stored.dim(2) != b.dim(-1) || !IsFloat(b.dtype()) || !IsWeight(stored) ||
      IsWeight(take.operands[1]) || shape.m.constant() > kMostRowsOfMatrix || !FitsGemm(node))
    return {};
  r.Absorb(take.result());
  const int64_t count = stored.dim(0).constant();
  const Expr all = node.matmul().transpose_b ? stored : SwapLastAxes(stored);
  const Matrices matrices{all, PackWeights(Reshape(all, {shape.n * count, shape.k}))};
  const auto for_each_row = [&](Expr x) {
    Shape whole = shape.batch;
    whole.insert(whole.end(), {shape.m, x.dim(-1)});
    return Reshape(Expand(x, whole), {Product(shape.batch) * shape.m, x.dim(-1)});
  };
  const Expr rows =
      for_each_row(node.matmul().transpose_a ? SwapLastAxes(r.operand(0)) : r.operand(0));
  Shape for_matrices = BatchOf(b.shape());
  for_matrices.insert(for_matrices.end(), {1, 1});
  const Expr given =
      Reshape(for_each_row(Reshape(r.Wrap(take.operands[1]), for_matrices)), {rows.dim(0)});
  // This checks them, and counts negative ones from the end.
  const Expr numbers = Take(r.Iota({count}), {given});
  // Tiles read each matrix once, but packed ones are first unpacked, which moves 9 times as much.
  const int64_t most_in_place = std::max<int64_t>(8, count * (matrices.packed ? 4 : 1));
  return ScaledAndBiased(r, rows.dim(0).constant() <= most_in_place
                                ? SumsInPlace(rows, numbers, matrices)
                                : GroupedSums(r, rows, numbers, matrices));
}

}  // namespace

Rule GatheredWeightsRule() { return {"gathered-weights", {Op::kMatMul}, GatherWeights}; }

}  // namespace opf
