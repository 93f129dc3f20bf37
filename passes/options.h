// What the passes are told.
#pragma once

#include <memory>
#include <set>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/target/device_description.h"
#include "passes/switches.h"

namespace opf {

// What the matmuls of an fp32 model may round their operands to.
enum class Precision { kModel, kTf32, kFp16, kBf16 };
enum class MatMulBackend {
  kAuto,
  kLibrary,
  kGenerated,
  kPlain,  // Generated as reductions, for a problem that a library turns out to refuse.
};

// How tiles split an fp32 matmul.
enum class Fp32Parts { kAuto, kHalves, kTf32 };

struct TextRule;

struct PassOptions {
  bool strict = false;    // No rewrite may reorder rounding.
  bool portable = false;  // The graph will be written as ONNX.
  bool fuse = true;       // Otherwise only the parts of one ONNX node share a kernel.
  Precision precision = Precision::kModel;
  MatMulBackend matmul_backend = MatMulBackend::kAuto;
  bool tunes = true;               // Otherwise each launch needs its first candidate only.
  bool takes_sizes = false;        // Kernels take them as arguments, and so serve other shapes too.
  bool shares_weights = false;     // With the plans of other shapes, which must prepare them alike.
  bool checks_fp16_range = false;  // A kernel that stores a finite value as infinite says so.
  bool mma_sync = false;           // Tiles take sm_80's main loop on any GPU.
  bool always_skips_hidden_keys = false;  // Otherwise attention does where the cost model gains.
  // If set, a convolution of any size takes the persistent kernel if it can, on this many blocks,
  // in up to four ways.
  int persistent_conv_blocks = 0;
  Fp32Parts fp32_parts = Fp32Parts::kAuto;
  DeviceDescription device;
  // The positions of ONNX nodes whose matmuls go to the side that the cost model did not choose.
  std::set<int> overruled;
  std::vector<std::shared_ptr<const TextRule>> user_rules;
  int opset = 0;  // Of the file that will be written. 0 keeps the model's.
  Switches switches;

  // The options for the matmuls of these ONNX nodes, which may be kept in fp32.
  PassOptions For(const Origins& matmuls) const;
  // The type that the operands of a matmul are rounded to. fp32 may stand for tf32.
  DType Narrowed(DType operands) const;
  // Whether a matmul or a convolution that our kernels could compute should go to them.
  bool PicksGenerated(const Origins& origins, bool is_predicted_faster = true) const;
  // Whether tensor cores must add up several products of the parts of such operands.
  bool Splits(DType operands) const {
    return operands == DType::kF32 && precision != Precision::kTf32;
  }
  bool uses_wgmma() const { return device.architecture().has_wgmma && !mma_sync; }
  bool uses_libraries() const {
    return (matmul_backend == MatMulBackend::kAuto || matmul_backend == MatMulBackend::kLibrary) &&
           !switches.disabled_emitters.contains("library");
  }
};

}  // namespace opf
