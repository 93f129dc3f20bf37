// The fused operators that ONNX Runtime's optimizers write into a file. Its attention and its
// quantized matmuls are with their families.
#include <algorithm>

#include "frontend/lowerings/quantization.h"

namespace opf {
namespace {

Expr PlusInput(OnnxOp& op, Expr x, int index) {
  return op.has_input(index) ? x + op.input(index) : x;
}

Expr Activate(OnnxOp& op, Expr x, std::span<const double> alpha, std::span<const double> beta) {
  if (!op.Has("activation")) return x;
  const Activation activation = NamedActivation(op.String("activation", ""), alpha, beta);
  return Convert(activation(Convert(x, Widened(x.dtype()))), x.dtype());
}

Expr FusedConv(OnnxOp& op) {
  const std::vector<double> parameters = op.FloatList("activation_params");
  const std::span<const double> all = parameters;
  return Activate(op, PlusInput(op, Convolve(op, op.input(0), op.input(1), 2), 3), all,
                  all.subspan(std::min<size_t>(all.size(), 1)));
}

Expr FusedGemm(OnnxOp& op) {
  const auto parameter = [&](std::string_view name) {
    return op.Has(name) ? std::vector{op.Float(name, 0)} : std::vector<double>{};
  };
  return Activate(op, Gemm(op), parameter("activation_alpha"), parameter("activation_beta"));
}

Expr FusedMatMul(OnnxOp& op) {
  const auto operand = [&](int index, std::string_view side) {
    Expr x = op.input(index);
    if (x.rank() < 2) return x;
    if (op.Flag(absl::StrCat("transBatch", side))) x = MoveAxis(x, 0, -2);
    return op.Flag(absl::StrCat("trans", side)) ? MoveAxis(x, -1, -2) : x;
  };
  return NumpyMatMul(operand(0, "A"), operand(1, "B"), op.Float("alpha", 1));
}

// The statistics, its outputs 1 and 2, serve training alone.
Results SkipNormalization(OnnxOp& op, bool centered) {
  if (op.has_output(1) || op.has_output(2)) throw Unsupported("its statistics are not supported");
  const Expr sum = PlusInput(op, op.input(0) + op.input(1), centered ? 4 : 3);
  const double epsilon = op.Float("epsilon", 1e-12F);
  const Expr y = centered ? PlusInput(op, Standardize(sum, {-1}, epsilon) * op.input(2), 3)
                          : sum * InverseRootMeanSquare(sum, {-1}, epsilon) * op.input(2);
  return {y, y, y, sum};
}

// The inputs 2 to 6 of an embedding layer are its three tables and the norm's scale and bias.
// `decode` turns elements of such an input into floats.
using ParameterDecoder = std::function<Expr(int index, Expr elements)>;

// Gives the normalized embeddings, the length of each sample, and the plain embeddings.
Results EmbedAndNormalize(OnnxOp& op, Expr positions, const ParameterDecoder& decode) {
  const Expr words = op.InputOfRank(0, 2);
  const auto rows = [&](int table, Expr ids) {
    return decode(table, Take(op.input(table), {ids}));
  };
  Expr sum = rows(2, words) + rows(3, positions);
  if (op.has_input(1)) sum = sum + rows(4, op.input(1));
  const Expr y = Standardize(sum, {-1}, op.Float("epsilon", 1e-12F)) * decode(5, op.input(5)) +
                 decode(6, op.input(6));
  const Expr mask = op.has_input(7) ? op.input(7) : Expand(words.Literal(0), words.shape());
  return {y, Squeeze(Sum(Cast(Apply(Op::kEqual, mask, 1), DType::kI32), {1}), {1}), sum};
}

Results EmbedLayerNormalization(OnnxOp& op) {
  return EmbedAndNormalize(op, op.has_input(8) ? op.input(8) : Positions(op.InputOfRank(0, 2), 1),
                           [](int /*index*/, Expr elements) { return elements; });
}

// The five scales follow the mask, and the five zero points follow those.
Results QEmbedLayerNormalization(OnnxOp& op) {
  return EmbedAndNormalize(op, Positions(op.InputOfRank(0, 2), 1), [&](int index, Expr elements) {
    return Dequantized(op, elements, index + 6, index + 11);
  });
}

}  // namespace

void AddRuntimeFusions(LoweringTable& table) {
  const auto add = [&](std::string_view name, Form form, std::function<Results(OnnxOp&)> lower) {
    table.Add(absl::StrCat("com.microsoft.", name), form, std::move(lower));
  };
  add("FusedConv", Form::kComposite, FusedConv);
  add("FusedGemm", Form::kComposite, FusedGemm);
  add("FusedMatMul", Form::kComposite, FusedMatMul);
  add("Gelu", Form::kWidened, [](OnnxOp& op) { return Gelu(op.input()); });
  add("BiasGelu", Form::kWidened, [](OnnxOp& op) { return Gelu(op.input(0) + op.input(1)); });
  add("FastGelu", Form::kComposite,
      [](OnnxOp& op) { return Apply(Op::kGeluTanh, PlusInput(op, op.input(), 1)); });
  add("QuickGelu", Form::kWidened, [](OnnxOp& op) {
    return op.input() * Apply(Op::kSigmoid, op.input() * op.Float("alpha", 1.702F));
  });
  add("SkipLayerNormalization", Form::kWidened,
      [](OnnxOp& op) { return SkipNormalization(op, /*centered=*/true); });
  add("SkipSimplifiedLayerNormalization", Form::kWidened,
      [](OnnxOp& op) { return SkipNormalization(op, /*centered=*/false); });
  add("EmbedLayerNormalization", Form::kWidened, EmbedLayerNormalization);
  add("QEmbedLayerNormalization", Form::kComposite, QEmbedLayerNormalization);
}

}  // namespace opf
