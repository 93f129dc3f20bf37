// Kernels that do more than read their operands as plain matrices.
#pragma once

#include <string>
#include <vector>

#include "harness/oracle.h"

namespace opf {

// A convolution with its channels last, and a ReLU.
struct WindowLayer {
  std::string dtype = "f16";
  Ints image;  // Its sizes in front of the channels.
  int64_t in = 64, out = 64;
  Ints taps;
  int64_t stride = 1, dilation = 1;
  bool is_padded = true, has_residual = false, returns_sums = false;

  Case ToCase() const;
};

// The same with groups, or transposed.
struct PartsLayer {
  Ints image;
  int64_t in, out, taps, stride = 1, pad = 0, groups = 1;
  bool is_transposed = false;

  Case ToCase() const;
};

// A LayerNorm or an RMSNorm in front of a matmul.
struct NormedLayer {
  enum class Ending { kBias, kPerceptron, kPostNorm };

  std::string dtype = "f16";
  int rows, depth, columns;
  bool centers = true;
  // With a second matmul, to which the norm's input or its result is added.
  Ending ending = Ending::kBias;
  bool follows_layer = false;

  Case ToCase() const;
};

// Four projections around attention.
Case SelfAttention(const std::string& dtype, int tokens, int head);

// A scale, a shift and a ReLU in front of a matmul.
Case NormalizedLayer(const std::string& dtype, int rows, int depth, int columns);
// A squeeze-excite scale in front of one.
Case ScaledImages(int pixels, int depth, int columns);
// Two matmuls with a GELU between them, and a residual where the widths allow it.
Case Perceptron(const std::string& dtype, int rows, int in, int hidden, int out);
// A matmul, and a row of a table that each of its rows chooses.
Case LayerWithEmbedding(int rows);
// A norm of a rolled image.
Case RolledNorm();
// Each head of a sequence by a matrix of its own, which the batch shares.
Case HeadsByTables(const std::string& dtype, int rows);
// Each layer reads the results of all before it.
Case DenseBlock(const std::string& dtype, int side);
// Attention within windows, with a constant bias for each head and another for each window.
Case WindowAttention(int windows, int keys, int depth);
// A gather by a large constant table, and the same transposed.
Case RelativePositions();

// With `large`, they have several tiles, and those that only Hopper's kernels take are among them.
std::vector<Case> OperandCases(bool large);
std::vector<Case> PartsCases();
// The end of a residual block and the start of the next, as one kernel.
std::vector<Case> BottleneckCases();
// The same, where the shortcut is a layer too.
Case ProjectedShortcut(int rows);
std::vector<Case> NormCases();
// Behind a large matmul, which adds up a few long runs of each row.
std::vector<Case> LongRunNormCases();

}  // namespace opf
