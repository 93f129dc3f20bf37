// ONNX Runtime's operators on weights of a few bits, with a scale for each block of them.
#include "frontend/import/narrow_values.h"
#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

int64_t ReadBlockSize(OnnxOp& op, std::optional<int64_t> fallback) {
  const int64_t block = op.Positive("block_size", fallback);
  if (block < 16 || (block & (block - 1)) != 0)
    throw InvalidInput("its block_size is ", block, ", expected a power of two from 16");
  return block;
}

// Older files store these inputs flat.
Expr InputReshaped(OnnxOp& op, int index, const Shape& shape) {
  const Expr x = op.input(index);
  const bool fits = !x->type.is_static() || Product(x.shape()) == Product(shape);
  return Reshape(fits ? x : op.input(index, shape), shape);
}

// A row of `count` codes ends at a whole byte.
Dim BytesInRow(const Dim& count, int64_t bits) { return BlockCount(count, 8 / bits); }

// [columns, blocks]
Expr ReadZeroPoints(OnnxOp& op, int64_t bits, const Shape& shape) {
  if (IsFloat(op.input(3).dtype())) return InputReshaped(op, 3, shape);
  const Expr bytes = InputReshaped(op, 3, {shape[0], BytesInRow(shape[1], bits)});
  return Slice(UnpackBits(CheckedBytes(bytes, "zero points"), bits), 1, 0, shape[1]);
}

// An `accuracy_level` permits coarser activations, and does not ask for them.
Expr MatMulNBits(OnnxOp& op) {
  if (op.Flag("weight_prepacked"))
    throw Unsupported("weights that are prepacked for another kernel are not supported");
  const int64_t bits = ReadBits(op);
  const int64_t block = ReadBlockSize(op, std::nullopt);
  const Dim depth = op.Positive("K");
  const Dim columns = op.Positive("N");
  const Dim blocks = BlockCount(depth, block);
  const Expr bytes = InputReshaped(op, 1, {columns, blocks, BytesInRow(block, bits)});
  const Expr codes =
      Reshape(UnpackBits(CheckedBytes(bytes, "weights"), bits), {columns, blocks * block});
  const auto for_each_weight = [&](Expr values) {
    if (!op.has_input(4)) return RepeatForBlocks(values, 1, block, depth);
    return GatherAlong(values, 1, Slice(op.InputOfRank(4, 1), 0, 0, depth));
  };
  const Expr zero_points = op.has_input(3)
                               ? for_each_weight(ReadZeroPoints(op, bits, {columns, blocks}))
                               : codes.Literal(MiddleCode(bits));
  const Expr weights = DecodeBlocks(Slice(codes, 1, 0, depth), zero_points,
                                    for_each_weight(InputReshaped(op, 2, {columns, blocks})));
  const Expr y = NumpyMatMul(op.input(), Transpose(weights, {1, 0}));
  return op.has_input(5) ? y + op.input(5, {columns}) : y;
}

// The 16 levels of bitsandbytes' FP4, or of its NF4, which are quantiles of a normal distribution.
Tensor Bnb4Levels(int64_t kind, DType dtype) {
  if (kind == 0) {
    std::vector<double> levels = {0, 1.0 / 192, 2.0 / 3, 1, 1.0 / 3, 1.0 / 2, 1.0 / 6, 1.0 / 4};
    for (size_t i = 0; i < 8; ++i) levels.push_back(-levels[i]);
    return Tensor::Of(dtype, {16}, levels);
  }
  if (kind != 1) throw InvalidInput("its quant_type is ", kind, ", expected 0 or 1");
  return Tensor::Of<double>(
      dtype, {16},
      {-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0,
       0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1});
}

// Its blocks run across the rows of the weights, and the high half of a byte comes first.
Expr MatMulBnb4(OnnxOp& op) {
  if (!op.Flag("transB", true)) throw Unsupported("transB = 0, for training, is not supported");
  const int64_t block = ReadBlockSize(op, std::nullopt);
  const Shape shape = {op.Positive("N"), op.Positive("K")};
  const Dim count = Product(shape);
  const Expr bytes = CheckedBytes(InputReshaped(op, 1, {BytesInRow(count, 4), 1}), "weights");
  const Expr codes = Slice(Reshape(Flip(UnpackBits(bytes, 4), 1), {bytes.dim(0) * 2}), 0, 0, count);
  const Expr scales = Real(InputReshaped(op, 2, {BlockCount(count, block)}));
  const Expr levels = op.builder().Constant(Bnb4Levels(op.Int("quant_type"), scales.dtype()));
  const Expr flat = Take(levels, {codes}) * RepeatForBlocks(scales, 0, block, count);
  const Expr weights = Reshape(Convert(flat, op.input(2).dtype()), shape);
  return NumpyMatMul(op.input(), Transpose(weights, {1, 0}));
}

// It gathers first, so that only the rows that are read are decoded.
Expr GatherBlockQuantized(OnnxOp& op) {
  const Expr data = op.input(0);
  const Expr indices = Cast(op.input(1), DType::kI64);
  const int64_t gathered = data.Axis(op.Int("gather_axis", 0));
  const int64_t quantized = data.Axis(op.Int("quantize_axis", 1));
  const int64_t block = ReadBlockSize(op, 128);
  // Data of the type u8 holds several codes in each element.
  const bool is_packed = !op.narrow().data;
  const int64_t bits = is_packed ? ReadBits(op) : 8;
  if (is_packed) CheckedBytes(data, "data");
  if (bits < 8 && (quantized != data.rank() - 1 || gathered == quantized))
    throw InvalidInput(
        "packed bytes must be quantized on their last axis, and gathered on another");

  const Dim size = data.dim(quantized) * (8 / bits);
  Shape blocks = data.shape();
  blocks[quantized] = BlockCount(size, block);
  const auto for_each_element = [&](Expr values) {
    if (gathered != quantized) {
      const int64_t axis = quantized < gathered ? quantized : quantized + indices.rank() - 1;
      return RepeatForBlocks(GatherAlong(values, gathered, indices), axis, block, size);
    }
    const Expr from_start =
        Where(Apply(Op::kLess, indices, 0), indices + op.builder().Size(size), indices);
    return GatherAlong(values, gathered, from_start / op.builder().Size(block));
  };
  Expr zero_points = data.Literal(is_packed ? MiddleCode(bits) : 0);
  if (op.has_input(3)) {
    Shape stored = blocks;
    stored.back() = BytesInRow(blocks.back(), bits);
    zero_points =
        for_each_element(Slice(UnpackBits(op.input(3, stored), bits), -1, 0, blocks.back()));
  }
  return DecodeBlocks(UnpackBits(GatherAlong(data, gathered, indices), bits), zero_points,
                      for_each_element(op.input(2, blocks)));
}

}  // namespace

int64_t ReadBits(OnnxOp& op, std::string_view attribute) {
  const int64_t bits = op.Int(attribute, 4);
  if (bits == 2 || bits == 4 || bits == 8) return bits;
  throw Unsupported("its bits are ", bits, ", where 2, 4 and 8 are supported");
}

Expr CheckedBytes(Expr x, std::string_view what) {
  if (x.dtype() != DType::kU8) throw InvalidInput("its ", what, " are ", x->type, ", expected u8");
  return x;
}

double MiddleCode(int64_t bits) { return 1 << (bits - 1); }

Expr DecodeBlocks(Expr codes, Expr zero_points, Expr scales) {
  const Expr wide = Real(scales);
  return Convert((Cast(codes, wide.dtype()) - Cast(zero_points, wide.dtype())) * wide,
                 scales.dtype());
}

void AddPackedWeights(LoweringTable& table) {
  table.Add("com.microsoft.MatMulNBits", Form::kComposite, MatMulNBits);
  table.Add("com.microsoft.MatMulBnb4", Form::kComposite, MatMulBnb4);
  table.Add("com.microsoft.GatherBlockQuantized", Form::kComposite, GatherBlockQuantized);
}

}  // namespace opf
