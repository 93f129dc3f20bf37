#include "codegen/scalar/scalarize.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "ir/eval/evaluator.h"
#include "ir/graph/convolution.h"
#include "ir/graph/infer.h"
#include "passes/fusion/slice_update.h"
#include "support/error.h"

namespace opf {
namespace {

using Kind = Instruction::Kind;

// Values read at several positions can multiply a program's length at every step.
constexpr int kMaxInstructionsPerElement = 3000;

Scalar WideVariable(std::string name, ScalarProgram& program) {
  return program.Add({.kind = Kind::kVariable, .dtype = DType::kI64, .name = std::move(name)});
}

Index WithGaps(const std::map<size_t, RowSpacing>& spacings, size_t number, const Index& position,
               ScalarProgram& program) {
  const auto found = spacings.find(number);
  if (found == spacings.end()) return position;
  const auto [width, pitch] = found->second;
  return position + program.Divide(position, width) * (pitch - width);
}

class Scalarizer {
 public:
  Scalarizer(const Region& region, const RowShare* share, size_t elements, ScalarProgram& program,
             OnChip on_chip = {})
      : region_(region),
        share_(share),
        on_chip_(std::move(on_chip)),
        program_(program),
        budget_(kMaxInstructionsPerElement * elements * on_chip_.longest_reduction /
                kMaxUnrolledReduction) {}

  void Store(size_t output, const Value* source, const Index& from, const Index& to, Scalar mask) {
    program_.Store(output, source->dtype(), Element(source, from, kAlways),
                   StoredAt(region_, output, to, program_), mask);
  }

  // In place, the elements that stay are neither loaded nor stored.
  void StoreUpdate(int input, const Index& from, const Index& to) {
    const Node& choice = *region_.outputs[0]->producer;
    const Ints sizes = choice.result()->type.sizes();
    const size_t kept = choice.operands[1] == region_.inputs[input] ? 1 : 2;
    const Scalar condition = Broadcasted(choice.operands[0], sizes, from, kAlways);
    const Scalar changes = kept == 1 ? program_.Not(condition) : condition;
    const Scalar copies =
        program_.MaskVariable(absl::StrCat("(in", input, " != out0)"), Varies::kWithinBlock);
    const Scalar value =
        program_.Select(changes, Broadcasted(choice.operands[3 - kept], sizes, from, kAlways),
                        Element(region_.inputs[input], from, copies));
    program_.Store(0, choice.result()->dtype(), value, to,
                   program_.Compute(Op::kOr, DType::kBool, {copies, changes}));
  }

  // `from` is a position in the slice, before its permutations.
  void StoreInSlice(size_t output, const Index& from, Scalar mask) {
    const SliceUpdate update = AsSliceUpdate(region_, region_.outputs[output]).value();
    const Permuted permuted = Permuted::Of(region_, update.part);
    const Index in_part = permuted.Place(from, program_);
    const Scalar index = Element(update.index, {}, kAlways);
    const Scalar length = WideVariable(UpdatedLengthName(output), program_);
    const Scalar outer = program_.FromIndex(program_.Divide(in_part, update.inner));
    const Scalar slice = program_.Compute(
        Op::kAdd, DType::kI64, {program_.Compute(Op::kMul, DType::kI64, {outer, length}), index});
    const Scalar zero = program_.Literal(Tensor::Scalar(DType::kI64, 0));
    const Scalar exists =
        program_.Both(program_.Compute(Op::kLessOrEqual, DType::kBool, {zero, index}),
                      program_.Compute(Op::kLess, DType::kBool, {index, length}));
    Store(output, permuted.source, from,
          CheckedIndex(slice, kMostUpdatedElements, program_.Not(kAlways)) * update.inner +
              program_.Remainder(in_part, update.inner),
          program_.Both(mask, exists));
  }

  // The element at a row-major position. Where `mask` fails, the position may be out of range and
  // the result is not used.
  Scalar Element(const Value* value, Index position, Scalar mask) {
    if (program_.refusal()) return program_.Refuse({}, {}, value->dtype());
    if (IsLiteral(value)) return program_.Literal(*value->constant());
    if (value == on_chip_.value) return on_chip_.read(position);
    if (const auto staged = std::ranges::find(on_chip_.staged, value);
        staged != on_chip_.staged.end())
      return on_chip_.read_staged(staged - on_chip_.staged.begin(), position);
    if (value->type.elements() == 1) {
      position = {};
      mask = kAlways;
    }
    // What the whole row shares must not be computed by some of its threads only.
    if (mask != kAlways && program_[mask].per_column && !program_.IsPerColumn(position) &&
        program_.IsWithin(position, value->type.elements())) {
      mask = kAlways;
    }
    const auto key = std::make_tuple(value, position, mask);
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    if (known_.size() > 2 * budget_ || std::cmp_greater(program_.size(), budget_)) {
      return program_.Refuse(Refusal::Kind::kRepeatedWork,
                             "it would compute the same values too many times", value->dtype());
    }
    const int input = region_.InputIndex(value);
    if (input >= 0) position = WithGaps(region_.input_spacings, input, position, program_);
    const Scalar scalar = input < 0 ? Compute(*value->producer, position, mask)
                                    : program_.Add({.kind = Kind::kLoad,
                                                    .dtype = value->dtype(),
                                                    .index = position,
                                                    .number = input,
                                                    .mask = mask});
    known_.emplace(key, scalar);
    return scalar;
  }

 private:
  Scalar Broadcasted(const Value* value, const Ints& sizes, const Index& position, Scalar mask) {
    return Element(value, program_.Apply(BroadcastMap(value->type.sizes(), sizes), position), mask);
  }

  Scalar Compute(const Node& node, const Index& position, Scalar mask) {
    if (IsElementwise(node.op)) return Elementwise(node, position, mask);
    if (IsView(node.op))
      return Element(node.operands[0], program_.Apply(ViewMap(node), position), mask);
    if (IsReduce(node.op)) return Reduction(node, position, mask);
    switch (node.op) {
      case Op::kIota: return program_.FromIndex(position);
      case Op::kConcat: return Concat(node, position, mask);
      case Op::kPad: return Pad(node, position, mask);
      case Op::kTake: return Take(node, position, mask);
      case Op::kMatMul: return MatMul(node, position, mask);
      case Op::kUnpack: return Unpack(node, position, mask);
      case Op::kPackedMatMul: return PackedMatMul(node, position, mask);
      case Op::kConv:
      case Op::kConvTranspose: return Conv(node, position, mask);
      default: throw InternalError(Info(node.op).name, " cannot be part of a kernel");
    }
  }

  Scalar Elementwise(const Node& node, const Index& position, Scalar mask) {
    const Type& type = node.result()->type;
    const Ints sizes = type.sizes();
    absl::InlinedVector<Scalar, 3> operands;
    for (const Value* operand : node.operands) {
      operands.push_back(Broadcasted(operand, sizes, position, mask));
    }
    if (node.op != Op::kConvert) return program_.Compute(node.op, type.dtype, std::move(operands));
    if (Widened(type.dtype) == Widened(node.operands[0]->dtype())) return operands[0];
    return program_.Compute(Op::kCast, Widened(type.dtype), std::move(operands));
  }

  // A position as (what lies before an axis, the index on it, what lies after it).
  struct Around {
    Index outer, on_axis, inner;
    int64_t inner_count;

    Index Position(int64_t extent) const {
      return (outer * extent + on_axis) * inner_count + inner;
    }
  };

  Around SplitAround(const Index& position, const Ints& sizes, size_t axis) {
    const int64_t inner = Product(std::span(sizes).subspan(axis + 1));
    const Index leading = program_.Divide(position, inner);
    const bool outermost = Product(std::span(sizes).first(axis)) == 1;
    return {outermost ? Index{} : program_.Divide(leading, sizes[axis]),
            outermost ? leading : program_.Remainder(leading, sizes[axis]),
            program_.Remainder(position, inner), inner};
  }

  Scalar Between(const Index& index, int64_t first, int64_t last, int64_t extent) {
    const Scalar below_last = last == extent ? kAlways : program_.Below(index, last);
    return program_.Both(below_last, program_.Not(program_.Below(index, first)));
  }

  // A roll joins the end of a value and its start. This is where that end begins.
  std::optional<int64_t> RotationOf(const Node& concat) const {
    const auto is_run = [&](const Value* part) {
      const Node& slice = *part->producer;
      return slice.op == Op::kSlice && region_.InputIndex(part) < 0 &&
             slice.operands[0]->type == concat.result()->type &&
             Product(slice.slice().steps) == 1 && std::ranges::min(slice.slice().steps) == 1;
    };
    if (concat.operands.size() != 2 || !std::ranges::all_of(concat.operands, is_run))
      return std::nullopt;
    const Node& end = *concat.operands[0]->producer;
    const Node& start = *concat.operands[1]->producer;
    const size_t axis = concat.concat().axis;
    const Dim& shift = end.slice().starts[axis];
    if (end.operands[0] != start.operands[0] || start.slice().starts[axis] != 0 ||
        start.result()->shape()[axis] != shift)
      return std::nullopt;
    return shift.constant();
  }

  Scalar Concat(const Node& node, const Index& position, Scalar mask) {
    const size_t axis = node.concat().axis;
    const Ints sizes = node.result()->type.sizes();
    const Around around = SplitAround(position, sizes, axis);
    if (const std::optional<int64_t> shift = RotationOf(node)) {
      Around turned = around;
      turned.on_axis = program_.Remainder(around.on_axis + *shift, sizes[axis]);
      return Element(node.operands[0]->producer->operands[0], turned.Position(sizes[axis]), mask);
    }
    std::optional<Scalar> result;
    int64_t last = 0;
    for (const Value* part : node.operands) {
      const int64_t extent = part->shape()[axis].constant();
      const int64_t first = std::exchange(last, last + extent);
      const Scalar inside = Between(around.on_axis, first, last, sizes[axis]);
      if (extent == 0 || program_.Is(inside, false)) continue;
      // A remainder shows that the index stays within the part, and so within its row.
      Around own = around;
      own.on_axis = first % extent == 0 && sizes[axis] % extent == 0
                        ? program_.Remainder(around.on_axis, extent)
                        : around.on_axis + -first;
      const Scalar value = Element(part, own.Position(extent), program_.Both(mask, inside));
      result = result ? program_.Select(inside, value, *result) : value;
    }
    return result ? *result : Zero(node);
  }

  Scalar Pad(const Node& node, const Index& position, Scalar mask) {
    const Ints sizes = node.result()->type.sizes();
    const Ints unpadded = node.operands[0]->type.sizes();
    Scalar inside = kAlways;
    Index source;
    const Ints strides = RowMajorStrides(unpadded);
    IndexMap unchanged;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const bool padded = sizes[axis] != unpadded[axis];
      unchanged.axes.push_back({sizes[axis], padded ? 0 : strides[axis]});
      if (!padded) continue;
      const Index index = SplitAround(position, sizes, axis).on_axis;
      const int64_t first = node.pad().before[axis].constant();
      inside = program_.Both(inside, Between(index, first, first + unpadded[axis], sizes[axis]));
      source = source + (index + -first) * strides[axis];
    }
    const Scalar fill = Element(node.operands[1], {}, kAlways);
    if (program_.Is(inside, false)) return fill;
    source = source + program_.Apply(unchanged.Coalesced(), position);
    return program_.Select(inside, Element(node.operands[0], source, program_.Both(mask, inside)),
                           fill);
  }

  Index CheckedIndex(Scalar value, int64_t extent, Scalar mask) {
    const Scalar checked = program_.Add({.kind = Kind::kCheckedIndex,
                                         .operands = {value},
                                         .number = extent,
                                         .mask = mask,
                                         .highest = extent - 1});
    return {0, {{checked, 1}}};
  }

  // What a formula of positions gives, as index arithmetic.
  std::optional<Index> AsIndex(Scalar value) {
    constexpr int64_t kNarrowIndices = int64_t{1} << 30;
    const Instruction own = program_[value];
    if (own.kind == Kind::kFromIndex) return own.index;
    if (own.kind != Kind::kCompute || own.dtype != DType::kI64 ||
        (own.op != Op::kAdd && own.op != Op::kMul && own.op != Op::kDiv) ||
        program_[own.operands[1]].kind != Kind::kLiteral) {
      return std::nullopt;
    }
    const int64_t number = program_[own.operands[1]].number;
    const std::optional<Index> index = AsIndex(own.operands[0]);
    if (!index || number < 1 || number >= kNarrowIndices ||
        !program_.IsWithin(*index, own.op == Op::kMul ? kNarrowIndices / number : kNarrowIndices)) {
      return std::nullopt;
    }
    if (own.op == Op::kDiv) return program_.Divide(*index, number);
    return own.op == Op::kAdd ? *index + number : *index * number;
  }

  Scalar Take(const Node& node, const Index& position, Scalar mask) {
    const Value* data = node.operands[0];
    if (data->type.elements() == 0) {
      throw InvalidInput(Describe(node.origins), " indexes the empty tensor ", data->type);
    }
    const Ints sizes = data->type.sizes();
    const Ints strides = RowMajorStrides(sizes);
    const auto [first, in_range] = node.take();
    const int64_t last = first + std::ssize(node.operands) - 1;
    const Ints result = node.result()->type.sizes();
    const Ints index_sizes(result.begin() + first, result.end() - (std::ssize(sizes) - last));
    const Around around = SplitAround(
        position, {Product(std::span(sizes).first(first)), Product(index_sizes), strides[last - 1]},
        1);
    Index source = around.outer * (sizes[first] * strides[first]) + around.inner;
    const Scalar is_checked = in_range ? program_.Not(kAlways) : mask;
    for (int64_t axis = first; axis < last; ++axis) {
      const Value* indices = node.operands[axis - first + 1];
      const Scalar value = Broadcasted(indices, index_sizes, around.on_axis, mask);
      const bool counts =
          indices->producer->op == Op::kIota && indices->type.elements() <= sizes[axis];
      const std::optional<Index> index = in_range || counts ? AsIndex(value) : std::nullopt;
      source =
          source + (index ? *index : CheckedIndex(value, sizes[axis], is_checked)) * strides[axis];
    }
    return Element(data, source, mask);
  }

  Scalar Zero(const Node& node) {
    return program_.Literal(Tensor::Scalar(node.result()->dtype(), 0));
  }

  using Term = std::function<Scalar(const Index& step)>;

  Scalar Combine(Op op, DType dtype, std::optional<Scalar> total, Scalar term) {
    return total ? program_.Compute(op, dtype, {*total, term}) : term;
  }

  Scalar Fold(const Node& node, Op reduce, const Index& position, Scalar mask, const Term& term) {
    const int64_t length = ReductionLength(node);
    const DType dtype = node.result()->dtype();
    const bool is_shared = share_ != nullptr && !program_.IsPerColumn(position) &&
                           (mask == kAlways || !program_[mask].per_column);
    const bool is_depthwise = IsShortDepthwise(node);
    if (is_shared && !is_depthwise &&
        (length > kMaxUnrolledReduction || length == share_->maps.reduced.extent())) {
      return FoldAcrossThreads(reduce, dtype, share_->columns(length), term);
    }
    if (length == on_chip_.shared_length && IsReduce(node.op))
      return FoldAcrossThreads(reduce, dtype, on_chip_.own_steps, term);
    if (length > on_chip_.longest_reduction && !is_depthwise) {
      return program_.Refuse(Refusal::Kind::kShapes,
                             absl::StrCat("a reduction over ", length,
                                          " elements does not run along the kernel's rows"),
                             dtype);
    }
    Scalar total = term({});
    for (int64_t step = 1; step < length; ++step)
      total = Combine(Combiner(reduce), dtype, total, term({step, {}}));
    return total;
  }

  Scalar FoldAcrossThreads(Op reduce, DType dtype, const std::vector<Column>& columns,
                           const Term& term) {
    const Op op = Combiner(reduce);
    const Scalar identity = program_.Literal(ReduceIdentity(reduce, dtype));
    std::optional<Scalar> total;
    for (auto column = columns.begin(); column != columns.end();) {
      // The lanes of a vector are valid together, so one selection serves them all.
      const Scalar valid = column->valid;
      Scalar run = term(column++->index);
      for (; column != columns.end() && column->valid == valid; ++column) {
        run = Combine(op, dtype, run, term(column->index));
      }
      total = Combine(op, dtype, total, program_.Select(valid, run, identity));
    }
    return program_.Add({.kind = Kind::kRowReduce,
                         .dtype = Widened(dtype),
                         .op = op,
                         .operands = {total.value_or(identity)}});
  }

  Scalar Reduction(const Node& node, const Index& position, Scalar mask) {
    const ReduceMaps maps = SplitAxes(node.operands[0]->type.sizes(), node.reduce().axes);
    const Index first = program_.Apply(maps.kept, position);
    return Fold(node, node.op, position, mask, [&](const Index& step) {
      return Element(node.operands[0], first + program_.Apply(maps.reduced, step), mask);
    });
  }

  Scalar MatMul(const Node& node, const Index& position, Scalar mask) {
    const Type& type = node.result()->type;
    const Ints sizes = type.sizes();
    const auto factor = [&](int side, const Index& step) {
      const Ints own = node.operands[side]->type.sizes();
      const bool k_is_last = side == 0 ? !node.matmul().transpose_a : node.matmul().transpose_b;
      const Ints strides = RowMajorStrides(own);
      IndexMap map;
      for (int64_t from_end = -std::ssize(sizes); from_end < -2; ++from_end) {
        const bool has_axis = -from_end <= std::ssize(own) && own.end()[from_end] > 1;
        map.axes.push_back({sizes.end()[from_end], has_axis ? strides.end()[from_end] : 0});
      }
      const int64_t free_stride = k_is_last ? own.back() : 1;
      map.axes.push_back({sizes.end()[-2], side == 0 ? free_stride : 0});
      map.axes.push_back({sizes.back(), side == 0 ? 0 : free_stride});
      const Index start = program_.Apply(map.Coalesced(), position);
      const Scalar stored =
          Element(node.operands[side], start + step * (k_is_last ? 1 : own.back()), mask);
      if (!HasByteOperands(node)) return stored;
      return program_.Compute(node.matmul().e4m3 ? Op::kFromE4m3 : Op::kCast, type.dtype, {stored});
    };
    Scalar sum = Fold(node, Op::kReduceSum, position, mask, [&](const Index& step) {
      return program_.Compute(Op::kMul, type.dtype, {factor(0, step), factor(1, step)});
    });
    if (node.matmul().alpha != 1) {
      const Scalar alpha =
          program_.Literal(Tensor::Scalar(Widened(type.dtype), node.matmul().alpha));
      sum = program_.Compute(Op::kMul, type.dtype, {sum, alpha});
    }
    if (node.operands.size() < 3) return sum;
    return program_.Compute(Op::kAdd, type.dtype,
                            {sum, Broadcasted(node.operands[2], sizes, position, mask)});
  }

  // The weight at `step` of a row. `packed` are the words, the scales and the zero points.
  Scalar Unpacked(std::span<Value* const> packed, int64_t k, const Index& row, const Index& step,
                  bool is_rounded, Scalar mask) {
    const int64_t rows = packed[0]->type.sizes().end()[-2];
    const int64_t bits = CodeBits(packed[0], k);
    const auto of_run = [&](const Value* runs) {
      const int64_t count = std::max<int64_t>(runs->type.elements() / rows, 1);
      return Element(runs, row * count + program_.Divide(step, k / count), mask);
    };
    return program_.Add(
        {.kind = Kind::kCall,
         .dtype = DType::kF32,
         .operands = {of_run(packed[0]), program_.FromIndex(program_.Remainder(step, 32 / bits)),
                      of_run(packed[1]), of_run(packed[2])},
         .name = absl::StrCat("DecodeWeight<", bits, ", ", is_rounded, ">")});
  }

  Scalar Unpack(const Node& node, const Index& position, Scalar mask) {
    const int64_t k = node.result()->type.sizes().back();
    return Unpacked(node.operands, k, program_.Divide(position, k), program_.Remainder(position, k),
                    /*is_rounded=*/false, mask);
  }

  Scalar PackedMatMul(const Node& node, const Index& position, Scalar mask) {
    const int64_t k = ReductionLength(node);
    const int64_t columns = node.result()->type.sizes().back();
    const Index row = program_.Divide(position, columns);
    const Index column = program_.Remainder(position, columns);
    return Fold(node, Op::kReduceSum, position, mask, [&](const Index& step) {
      const Scalar weight = Unpacked(std::span(node.operands).subspan(1), k, column, step,
                                     IsHalf(node.operands[0]->dtype()), mask);
      return program_.Compute(Op::kMul, DType::kF32,
                              {Element(node.operands[0], row * k + step, mask), weight});
    });
  }

  // The index that an output position and a tap read on one axis, and whether there is one.
  std::pair<Index, Scalar> ConvSource(const ConvShape& conv, size_t axis, const Index& position,
                                      const Index& tap) {
    const int64_t stride = conv.strides[axis];
    const int64_t pad = conv.pads[axis];
    if (!conv.transposed) {
      const Index padded = position * stride + tap * conv.dilations[axis];
      const int64_t reach = (conv.narrow[axis] - 1) * stride + conv.span(axis);
      return {padded + -pad, Between(padded, pad, std::min(pad + conv.wide[axis], reach), reach)};
    }
    // The margin keeps the dividend from being negative.
    const int64_t margin = CeilDiv(conv.span(axis), stride);
    const Index shifted = position + tap * -conv.dilations[axis] + (pad + margin * stride);
    const Index index = program_.Divide(shifted, stride);
    const Scalar on_grid = program_.Below(program_.Remainder(shifted, stride), 1);
    return {index + -margin,
            program_.Both(Between(index, margin, margin + conv.narrow[axis], -1), on_grid)};
  }

  struct Strided {
    const Value* value;
    Ints strides;
  };

  // What `value` is a permutation of, and the strides of its axes there. A position that may lie in
  // the padding would not simplify on its way through the view.
  Strided Untransposed(const Value* value) const {
    const Node& view = *value->producer;
    if (view.op != Op::kTranspose || region_.InputIndex(value) >= 0)
      return {value, RowMajorStrides(value->type.sizes())};
    const auto [source, inner] = Untransposed(view.operands[0]);
    Ints strides = view.transpose().order;
    for (int64_t& stride : strides) stride = inner[stride];
    return {source, strides};
  }

  Scalar Conv(const Node& node, const Index& position, Scalar mask) {
    const ConvShape conv = ConvShape::Of(node);
    const DType dtype = node.result()->dtype();
    const Ints sizes = node.result()->type.sizes();
    const Strided image = Untransposed(node.operands[0]);
    const int64_t taps = Product(conv.kernel);
    const Around filter = SplitAround(position, sizes, 1);
    const Index group = program_.Divide(filter.on_axis, conv.output_channels());
    return Fold(node, Op::kReduceSum, position, mask, [&](const Index& step) {
      const Index in_group = program_.Divide(step, taps);
      const Index tap = program_.Remainder(step, taps);
      const Index channel = group * conv.input_channels() + in_group;
      Index source = filter.outer * image.strides[0] + channel * image.strides[1];
      Scalar inside = kAlways;
      for (size_t axis = 0; axis < conv.kernel.size(); ++axis) {
        const auto [index, valid] =
            ConvSource(conv, axis, SplitAround(position, sizes, axis + 2).on_axis,
                       SplitAround(tap, conv.kernel, axis).on_axis);
        source = source + index * image.strides[axis + 2];
        inside = program_.Both(inside, valid);
      }
      const Index pair = conv.transposed
                             ? channel * conv.output_channels() +
                                   program_.Remainder(filter.on_axis, conv.output_channels())
                             : filter.on_axis * conv.input_channels() + in_group;
      const Scalar weight = Element(node.operands[1], pair * taps + tap, mask);
      const Scalar pixel = program_.Is(inside, false)
                               ? Zero(node)
                               : Element(image.value, source, program_.Both(mask, inside));
      // A pad is a zero that gets multiplied; a gap in a transposed convolution is no term at all.
      if (conv.transposed)
        return program_.Select(inside, program_.Compute(Op::kMul, dtype, {pixel, weight}),
                               Zero(node));
      return program_.Compute(Op::kMul, dtype,
                              {program_.Select(inside, pixel, Zero(node)), weight});
    });
  }

  const Region& region_;
  const RowShare* share_;
  OnChip on_chip_;
  ScalarProgram& program_;
  size_t budget_;
  absl::flat_hash_map<std::tuple<const Value*, Index, Scalar>, Scalar> known_;
};

// Where whole rows are joined side by side, a thread stores its own columns of each. It would
// otherwise compute those of other threads again.
std::vector<const Value*> PartsOfRows(const Region& region, const Value* value,
                                      const RowShare& share) {
  const Node& node = *value->producer;
  if (node.op != Op::kConcat || region.InputIndex(value) >= 0) return {value};
  const int64_t rows = share.maps.kept.extent();
  const bool are_contiguous =
      share.maps.reduced.axes.size() == 1 && share.maps.reduced.axes[0].stride == 1;
  const auto is_row = [&](const Value* part) {
    return part->type.elements() >= rows * share.maps.reduced.extent();
  };
  if (!are_contiguous || !std::ranges::all_of(node.operands, is_row) ||
      Product(std::span(value->shape()).first(node.concat().axis)) != rows) {
    return {value};
  }
  return {node.operands.begin(), node.operands.end()};
}

// The positions that a thread stores, in a value whose rows have `width` elements.
std::vector<Column> ShareOfRow(const RowShare& share, int64_t width, ScalarProgram& program) {
  if (width == 1) return {{share.row, share.leads}};
  std::vector<Column> columns = share.columns(width);
  for (Column& column : columns) {
    column.index = width == share.maps.reduced.extent()
                       ? program.Apply(share.maps.kept, share.row) +
                             program.Apply(share.maps.reduced, column.index)
                       : share.row * width + column.index;
  }
  return columns;
}

}  // namespace

Permuted Permuted::Of(const Region& region, const Value* output) {
  Permuted permuted{output, {}};
  for (;;) {
    const Node& node = *permuted.source->producer;
    if (region.InputIndex(permuted.source) >= 0 ||
        (node.op != Op::kReshape && node.op != Op::kTranspose)) {
      return permuted;
    }
    if (node.op == Op::kTranspose)
      permuted.to_output.insert(permuted.to_output.begin(), InverseMap(node));
    permuted.source = node.operands[0];
  }
}

Index Permuted::Place(Index position, ScalarProgram& program) const {
  return program.ApplyInTurn(to_output, std::move(position));
}

std::optional<Scalar> ReadPair(const std::array<Index, 2>& places, const Index& position,
                               DType dtype, ScalarProgram& program) {
  if (position != places[0] && position != places[1]) return std::nullopt;
  return program.Add({.kind = Kind::kVariable,
                      .dtype = dtype,
                      .name = position == places[0] ? "first" : "second"});
}

Index StoredAt(const Region& region, size_t output, const Index& position, ScalarProgram& program) {
  return WithGaps(region.spacings, output, position, program);
}

std::vector<Scalar> ScalarizeValues(const Region& region, const std::vector<Element>& elements,
                                    ScalarProgram& program, const OnChip& on_chip) {
  Scalarizer scalarizer(region, nullptr, elements.size(), program, on_chip);
  std::vector<Scalar> scalars;
  scalars.reserve(elements.size());
  for (const auto& [value, position, mask] : elements)
    scalars.push_back(scalarizer.Element(value, position, mask));
  return scalars;
}

int64_t ReductionLength(const Node& node) {
  if (node.op == Op::kMatMul) return MeasureMatMul(node).k.constant();
  if (IsGemm(node.op)) return node.operands[1]->shape().back().constant();
  if (node.op == Op::kPackedMatMul) return node.operands[0]->shape().back().constant();
  if (IsConv(node.op)) {
    const ConvShape conv = ConvShape::Of(node);
    return conv.input_channels() * Product(conv.kernel);
  }
  if (!IsReduce(node.op)) return 0;
  return node.operands[0]->type.elements() / node.result()->type.elements();
}

void ScalarizeElements(const Region& region, const std::vector<Index>& positions,
                       const std::vector<Index>& places, ScalarProgram& program) {
  Scalarizer scalarizer(region, nullptr, positions.size(), program);
  for (size_t element = 0; element < positions.size(); ++element) {
    if (region.updated_input) {
      scalarizer.StoreUpdate(*region.updated_input, positions[element], places[element]);
      continue;
    }
    for (size_t i = 0; i < region.outputs.size(); ++i) {
      scalarizer.Store(i, region.outputs[i], positions[element], places[element], kAlways);
    }
  }
}

void ScalarizeInGroup(const Region& region, const RowShare& share, const GroupStores& stores,
                      ScalarProgram& program) {
  const size_t columns = share.columns(share.maps.reduced.extent()).size();
  Scalarizer scalarizer(region, &share, columns * stores.positions.size(), program);
  for (const size_t i : stores.at_positions) {
    const Permuted permuted = Permuted::Of(region, region.outputs[i]);
    for (const Index& position : stores.positions) {
      scalarizer.Store(i, permuted.source, position, permuted.Place(position, program),
                       program.Both(share.has_row, share.leads));
    }
  }
  for (const auto& [i, positions] : stores.in_slices) {
    for (const Index& position : positions)
      scalarizer.StoreInSlice(i, position, program.Both(share.has_row, share.leads));
  }
  for (const auto& [i, positions] : stores.in_parts) {
    for (const Index& position : positions) {
      scalarizer.Store(i, region.outputs[i], position, position,
                       program.Both(share.has_row, share.leads));
    }
  }
  for (const size_t i : stores.whole) {
    for (int64_t first = 0; first < region.outputs[i]->type.elements(); first += stores.width) {
      for (const auto& [column, valid] : share.columns(stores.width)) {
        scalarizer.Store(i, region.outputs[i], column + first, column + first,
                         program.Both(stores.stores_whole, valid));
      }
    }
  }
}

void ScalarizeKeptSlices(const Region& region, size_t output, int64_t lanes,
                         ScalarProgram& program) {
  const SliceUpdate update = AsSliceUpdate(region, region.outputs[output]).value();
  Scalarizer scalarizer(region, nullptr, lanes, program);
  const Index first =
      program.Variable("piece", update.kept->type.elements() / lanes, Varies::kWithinBlock) * lanes;
  const Scalar stays = program.Not(program.Compute(
      Op::kEqual, DType::kBool,
      {WideVariable("slice", program), scalarizer.Element(update.index, {}, kAlways)}));
  for (int64_t lane = 0; lane < lanes; ++lane)
    scalarizer.Store(output, update.kept, first + lane, first + lane, stays);
}

void ScalarizeRow(const Region& region, const RowShare& share, ScalarProgram& program) {
  const int64_t rows = share.maps.kept.extent();
  const int64_t length = share.maps.reduced.extent();
  size_t elements = share.columns(length).size();
  for (const Value* output : region.outputs) {
    if (output->type.elements() % rows != 0) {
      program.Refuse(
          Refusal::Kind::kShapes,
          absl::StrCat("the result ", output->type, " does not have the kernel's ", rows, " rows"));
      return;
    }
    for (const Value* part : PartsOfRows(region, Permuted::Of(region, output).source, share)) {
      const int64_t width = part->type.elements() / rows;
      if (width > 1) elements = std::max(elements, share.columns(width).size());
    }
  }
  Scalarizer scalarizer(region, &share, elements, program);
  for (size_t i = 0; i < region.outputs.size(); ++i) {
    const Permuted permuted = Permuted::Of(region, region.outputs[i]);
    const int64_t whole = permuted.source->type.elements() / rows;
    int64_t before = 0;
    for (const Value* part : PartsOfRows(region, permuted.source, share)) {
      const int64_t width = part->type.elements() / rows;
      for (const auto& [from, valid] : ShareOfRow(share, width, program)) {
        const Index to = from + share.row * (whole - width) + before;
        scalarizer.Store(i, part, from, permuted.Place(to, program),
                         program.Both(share.has_row, valid));
      }
      before += width;
    }
  }
}

}  // namespace opf
