#include "codegen/library/cudnn.h"

#include <algorithm>

#include "codegen/emitters.h"
#include "codegen/library/plain_kernel.h"
#include "codegen/scalar/roofline.h"

namespace opf {
namespace {

ConvCall DescribeConv(const Region& region, const Node& conv, const PassOptions& options) {
  ConvCall call{.shape = ConvShape::Of(conv),
                .dtype = conv.result()->dtype(),
                .image_argument = region.InputIndex(conv.operands[0]),
                .weights_argument = region.InputIndex(conv.operands[1])};
  // A lower precision allows tf32, which rounds no more than fp16 or bf16 would.
  call.tf32 = call.dtype == DType::kF32 && options.precision != Precision::kModel &&
              MayUseTensorCores(call.shape, options.device);
  return call;
}

class CudnnEmitter final : public Emitter {
 public:
  EmitterKind kind() const override { return EmitterKind::kCudnn; }
  bool HasAnchors() const override { return true; }
  bool IsAnchor(const Node& node, const PassOptions& options) const override {
    return SuitsCudnn(node, options);
  }

  OrRefusal<Cost> Weigh(const Region& region, const Node* anchor,
                        const PassOptions& options) const override {
    if (region.nodes.back() != anchor) return RefuseEpilogue();
    if (region.nodes.front() != anchor) return RefusePrologue();
    const ConvCall call = DescribeConv(region, *anchor, options);
    const DeviceDescription& device = options.device;
    Cost cost = RooflineCost(region, device.matmul_flops_per_us(call.dtype, call.tf32),
                             device.rates().arithmetic_efficiency, device);
    // Its tensor cores want channels last, so it transposes the input and the result.
    if (call.tf32 || IsHalf(call.dtype))
      cost.time_us = std::max(cost.time_us, device.StreamingUs(3 * cost.bytes));
    return cost;
  }

  std::vector<Call> Emit(const Region& region, const Node* anchor,
                         const PassOptions& options) const override {
    return WithPlainKernel(DescribeConv(region, *anchor, options), region, options);
  }

  Refusal RefusePrologue() const override { return TheCublasLtEmitter().RefusePrologue(); }
  Refusal RefuseEpilogue() const override {
    return {Refusal::Kind::kEpilogue, "cuDNN takes no epilogue",
            TheCublasLtEmitter().RefuseEpilogue().advice};
  }
};

}  // namespace

const Emitter& TheCudnnEmitter() {
  static const CudnnEmitter kEmitter;
  return kEmitter;
}

bool SuitsCudnn(const Node& node, const PassOptions& options) {
  if (!IsConv(node.op) || !IsFloat(node.result()->dtype()) ||
      node.operands[0]->dtype() != node.result()->dtype() ||
      options.device.cudnn_version.value_or(0) == 0 || !options.uses_libraries()) {
    return false;
  }
  const ConvShape shape = ConvShape::Of(node);
  constexpr int64_t kMaxElements = int64_t{1} << 30;
  const int64_t largest = std::max(
      {shape.wide_channels * Product(shape.wide), shape.narrow_channels * Product(shape.narrow),
       node.operands[1]->type.elements(), Product(shape.strides), Product(shape.dilations)});
  return shape.wide.size() <= 3 && largest <= kMaxElements &&
         (!IsShortDepthwise(node) || options.matmul_backend != MatMulBackend::kAuto);
}

bool MayUseTensorCores(const ConvShape& shape, const DeviceDescription& device) {
  return shape.wide.size() < 3 || device.cudnn_version < 90800 || device.cudnn_version >= 91600;
}

}  // namespace opf
