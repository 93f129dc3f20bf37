// Passes, what they are told, and what they record.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "ir/target/device_description.h"
#include "passes/fusion/fingerprint.h"
#include "passes/switches.h"

namespace opf {

// What the products of an fp32 model may round their operands to.
enum class Precision { kModel, kTf32, kFp16, kBf16 };
enum class Products {
  kAuto,
  kLibrary,
  kGenerated,
  kPlain,  // Generated as reductions, for a problem that a library turns out to refuse.
};

// How tiles split an fp32 product.
enum class Fp32Parts { kAuto, kHalves, kTf32 };

struct TextRule;

struct PassOptions {
  bool strict = false;    // No rewrite may reorder rounding.
  bool portable = false;  // The graph will be written as ONNX.
  bool fuse = true;       // Otherwise only the parts of one ONNX node share a kernel.
  Precision precision = Precision::kModel;
  Products products = Products::kAuto;
  bool tunes = true;               // Otherwise each launch needs its first candidate only.
  bool checks_fp16_range = false;  // A kernel that stores a finite value as infinite says so.
  bool mma_sync = false;           // Tiles take sm_80's main loop on any GPU.
  bool always_skips_hidden_keys = false;  // Otherwise attention does where the cost model gains.
  Fp32Parts fp32_parts = Fp32Parts::kAuto;
  DeviceDescription device;
  // The positions of ONNX nodes whose products go to the side that the cost model did not choose.
  std::set<int> overruled;
  std::vector<std::shared_ptr<const TextRule>> user_rules;
  int opset = 0;  // Of the file that will be written. 0 keeps the model's.
  Switches switches;

  // The options for the products of these ONNX nodes, which may be kept in fp32.
  PassOptions For(const Origins& products) const;
  // The type that the operands of a product are rounded to. fp32 may stand for tf32.
  DType Narrowed(DType operands) const;
  // Whether a product or a convolution that tiles could compute should go to them.
  bool PicksTiles(const Node& product, bool is_predicted_faster) const;
  // Whether tensor cores must add up several products of the parts of such operands.
  bool Splits(DType operands) const {
    return operands == DType::kF32 && precision != Precision::kTf32;
  }
  bool uses_wgmma() const { return device.capability == 90 && !mma_sync; }
  bool uses_libraries() const {
    return (products == Products::kAuto || products == Products::kLibrary) &&
           !switches.disabled_emitters.contains("library");
  }
};

struct Remark {
  enum class Kind {
    kRewritten,
    kDeclined,  // A rule's pattern matched, and its guard did not hold.
    kRefused,   // Two neighbours stay in different kernels.
    kFused,     // Neighbours become one kernel.
  };
  Kind kind;
  std::string rule;
  Origins origins;
  std::string reason;
  std::string advice;  // What a user can do about a refusal.
  int decision = 0;    // Counts from 1 the rewrites and fusions that the plan could do without.
};

// What the fuser needs of a schedule, or why a region has none.
struct Estimate {
  std::string emitter;
  double time_us = 0;
  bool is_cudnn = false;
  std::string refusal;
};

struct PassContext {
  PassOptions options;
  std::vector<Remark> remarks;
  std::shared_ptr<ByRegion<Estimate>> estimates = std::make_shared<ByRegion<Estimate>>();
  int decisions = 0;
  std::set<std::string> offered_rules;

  // Which switch forbids the next decision, or nothing.
  std::string SwitchedOff(std::string_view rule, const Origins& origins) const;
  // Whether the switches allow a decision. It is recorded either way.
  bool Decide(std::string_view rule, Origins origins);
};

struct Pass {
  std::string name;
  std::function<void(Graph&, PassContext&)> run;
};

using PassObserver = std::function<void(const std::string& pass, const Graph&)>;

// Verifies the graph after each pass, so that an error names the one that broke it. Without
// tuning, it does so only after the last.
void RunPasses(const std::vector<Pass>& passes, Graph& graph, PassContext& context,
               const PassObserver& observer = {});

// Rewrites that only remove work.
Pass SimplifyPass();
// Constant folding alone: all that the unfused baseline gets.
Pass FoldPass();
// Replaces each composite by its body. A node that cannot run is an error.
Pass LowerPass();
// Makes a fusion of each convolution that the tile emitter should take.
Pass TileConvolutionsPass();
// Brings primitives into the forms that the emitters and the library take.
Pass LegalizePass();
// Makes each kernel a fusion node. What stays outside is constants, host ops and free reshapes.
Pass FusePass();
// Makes runs of nodes that a compiler would fuse into fusion nodes, knowing no device.
Pass GroupPass();

}  // namespace opf
