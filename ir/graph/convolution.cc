#include "ir/graph/convolution.h"

#include "absl/strings/str_cat.h"

namespace opf {

ConvShape ConvShape::Of(Op op, const attr::Conv& attributes, const Ints& x, const Ints& weights,
                        const Ints& result) {
  const bool transposed = op == Op::kConvTranspose;
  const Ints& wide = transposed ? result : x;
  const Ints& narrow = transposed ? x : result;
  const auto spatial = [](const Ints& sizes) { return Ints(sizes.begin() + 2, sizes.end()); };
  return {.transposed = transposed,
          .batch = x[0],
          .groups = weights[1] == 0 ? 1 : wide[1] / weights[1],
          .wide_channels = wide[1],
          .narrow_channels = narrow[1],
          .wide = spatial(wide),
          .narrow = spatial(narrow),
          .kernel = spatial(weights),
          .strides = attributes.strides,
          .dilations = attributes.dilations,
          .pads = ToInts(attributes.pads)};
}

ConvShape ConvShape::Of(const Node& node) {
  return Of(node.op, node.conv(), node.operands[0]->type.sizes(), node.operands[1]->type.sizes(),
            node.result()->type.sizes());
}

bool ConvShape::is_symmetric() const {
  for (size_t axis = 0; axis < wide.size(); ++axis) {
    const int64_t room = wide[axis] + 2 * pads[axis] - span(axis);
    if (room < 0 || room / strides[axis] + 1 != narrow[axis]) return false;
  }
  return true;
}

double ConvShape::flops() const {
  const int64_t per_position = narrow_channels * (wide_channels / groups) * Product(kernel);
  return 2 * static_cast<double>(batch * Product(narrow)) * static_cast<double>(per_position);
}

std::string ConvShape::ToString() const {
  std::string text =
      absl::StrCat(batch, "x", wide_channels, opf::ToString(wide), transposed ? " from " : " to ",
                   narrow_channels, opf::ToString(narrow), " kernel=", opf::ToString(kernel));
  if (Product(strides) > 1) absl::StrAppend(&text, " strides=", opf::ToString(strides));
  if (Product(dilations) > 1) absl::StrAppend(&text, " dilations=", opf::ToString(dilations));
  if (pads != Ints(pads.size())) absl::StrAppend(&text, " pads=", opf::ToString(pads));
  if (groups > 1) absl::StrAppend(&text, " groups=", groups);
  return text;
}

bool IsShortDepthwise(const Node& node) {
  constexpr int64_t kMostDepthwiseTaps = 81;
  if (node.op != Op::kConv) return false;
  const ConvShape conv = ConvShape::Of(node);
  return conv.input_channels() == 1 && conv.groups > 1 &&
         Product(conv.kernel) <= kMostDepthwiseTaps;
}

}  // namespace opf
