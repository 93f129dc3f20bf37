#include "frontend/model/packed_model.h"

#include <array>

#include "frontend/model/proto.h"
#include "frontend/tensors/tensor_proto.h"
#include "support/error.h"

namespace opf {

PackedModel PackModel(const SourceModel& model) {
  static constexpr std::array<char, 64> kPadding{};
  pb::ModelProto message = model.proto();
  PackedModel packed;
  int64_t offset = 0;
  for (pb::TensorProto& proto : *message.mutable_graph()->mutable_initializer()) {
    const auto data = model.initializers().find(proto.name());
    if (data == model.initializers().end()) continue;
    const int64_t bytes = data->second.bytes();
    LocateData("weights.bin", offset, bytes, proto);
    const int64_t padded = RoundUp(bytes, std::ssize(kPadding));
    packed.weights.push_back(data->second.view());
    packed.weights.emplace_back(kPadding.data(), padded - bytes);
    offset += padded;
  }
  if (message.ByteSizeLong() > kMaxMessageBytes)
    throw Unsupported("the model's nodes and subgraphs alone take more than 2 GB");
  packed.message = message.SerializeAsString();
  return packed;
}

}  // namespace opf
