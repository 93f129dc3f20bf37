// A convolution or a matmul with constant weights, and its constant bias.
#pragma once

#include <optional>
#include <vector>

#include "passes/linear/channel_map.h"
#include "passes/rewrite/rewriter.h"

namespace opf {

inline constexpr std::string_view kSharedWeights = "the weights are read elsewhere too";

class Layer {
 public:
  // `result` may also be that of the Add that gives a matmul of more than two axes its bias.
  static std::optional<Layer> Of(Value* result);

  Value* input() const { return node_->operands[0]; }
  Value* result() const { return result_; }
  const Node& node() const { return *node_; }
  // A convolution's primitive, which may be inside its composite. Null for a matmul.
  const Node* conv() const { return conv_; }
  int channel_axis() const { return conv_ != nullptr ? 1 : result_->type.rank() - 1; }
  bool has_bias() const { return bias_ != nullptr; }
  bool shares_weights() const { return node_->operands[1]->users.size() > 1; }
  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }
  int64_t groups() const { return groups_; }
  int64_t taps() const { return taps_; }
  // Whether each result meets every weight, so that a shift of the input is one of the result.
  bool MeetsEveryTap() const;
  // Whether the layer and `after` may cancel an offset of the data with less error than they would
  // once `after` is part of the weights.
  bool CancelsOffset(const ChannelMap& after) const;

  // [outputs, inputs of a group, taps], with a matmul's alpha.
  std::vector<double> Weights() const;
  std::vector<double> Bias() const;
  // The layer on `x` with these, which may have another number of outputs. This and the next
  // decline if the weights or the bias would leave the range of their type.
  Replacement With(Rewriter& r, Value* x, const std::vector<double>& weights,
                   const std::vector<double>& bias) const;
  // The layer that gives after(layer(before(x))).
  Replacement Between(Rewriter& r, Value* x, const ChannelMap& before,
                      const ChannelMap& after) const;

 private:
  // Between the stored layout and that of Weights.
  int64_t StoredIndex(int64_t index, int64_t outputs) const;
  // Whether the output's weights multiply without rounding, and take differences or are small
  // beside `offset`.
  bool CancelsExactly(int64_t output, double offset, double gain) const;
  // Changes one stored row of weights, and adds what follows from it to `bias` and `largest`.
  void MapRow(std::span<double> weights, int64_t row, const ChannelMap& before,
              const ChannelMap& after, std::span<double> bias, std::span<double> largest) const;
  // `largest` has the largest magnitude among the weights of each output, and then among
  // those of each input that was scaled.
  Replacement Rebuilt(Rewriter& r, Value* x, const Tensor& weights,
                      const std::vector<double>& largest, const std::vector<double>& bias) const;

  const Node* node_ = nullptr;
  const Node* conv_ = nullptr;
  Value* result_ = nullptr;
  const Tensor* bias_ = nullptr;
  double alpha_ = 1;
  bool inputs_first_ = false;
  int64_t inputs_ = 0, outputs_ = 0, groups_ = 1, taps_ = 1;
};

}  // namespace opf
