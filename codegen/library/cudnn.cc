#include "codegen/library/cudnn.h"

#include <algorithm>

#include "codegen/scalar/scalarize.h"

namespace opf {

bool SuitsCudnn(const Node& node, const PassOptions& options) {
  if (!IsConv(node.op) || !IsFloat(node.result()->dtype()) ||
      options.device.cudnn_version.value_or(0) == 0 || !options.uses_libraries()) {
    return false;
  }
  const ConvShape shape = ConvShape::Of(node);
  constexpr int64_t kMaxElements = int64_t{1} << 30;
  const int64_t largest = std::max(
      {shape.wide_channels * Product(shape.wide), shape.narrow_channels * Product(shape.narrow),
       node.operands[1]->type.elements(), Product(shape.strides), Product(shape.dilations)});
  return shape.wide.size() <= 3 && largest <= kMaxElements &&
         (!IsShortDepthwise(node) || options.products != Products::kAuto);
}

bool MayUseTensorCores(const ConvShape& shape, const DeviceDescription& device) {
  return shape.wide.size() < 3 || device.cudnn_version < 90800 || device.cudnn_version >= 91600;
}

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

}  // namespace opf
