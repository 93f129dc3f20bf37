// A convolution or a matmul with constant weights, and its constant bias, while still closed.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace opf {

// x * scale + shift, with a number for each channel.
struct ChannelMap {
  std::vector<double> scale, shift;
};

class Layer {
 public:
  // `result` may also be that of the Add that gives a matmul of more than two axes its bias.
  static std::optional<Layer> Of(Value* result);

  Value* input() const { return node_->operands[0]; }
  Value* result() const { return result_; }
  const Node& node() const { return *node_; }
  // The primitive inside a convolution's composite, or null.
  const Node* conv() const { return conv_; }
  int channel_axis() const { return conv_ != nullptr ? 1 : result_->type.rank() - 1; }
  bool has_bias() const { return bias_ != nullptr; }
  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int64_t groups() const { return groups_; }
  int64_t taps() const { return taps_; }
  // Whether each result meets every weight, so that a shift of the input is one of the result.
  bool MeetsEveryTap() const;

  // [outputs, inputs of a group, taps], with a matmul's alpha.
  std::vector<double> Weights() const;
  std::vector<double> Bias() const;
  // The layer on `x` with these, which may have another number of outputs. Without weights it
  // keeps its own. It declines if they would leave the range of their type.
  Replacement With(Rewriter& r, Value* x, const std::vector<double>* weights,
                   const std::vector<double>& bias) const;

 private:
  // Between the stored layout and that of Weights.
  int64_t StoredIndex(int64_t index, int64_t outputs) const;

  const Node* node_ = nullptr;
  const Node* conv_ = nullptr;
  Value* result_ = nullptr;
  const Tensor* bias_ = nullptr;
  bool inputs_first_ = false;
  int64_t inputs_ = 0, outputs_ = 0, groups_ = 1, taps_ = 1;
};

// The numbers of a constant that varies along `axis` of `result` at most.
std::optional<std::vector<double>> AlongChannels(const Value* constant, const Type& result,
                                                 int axis);

}  // namespace opf
