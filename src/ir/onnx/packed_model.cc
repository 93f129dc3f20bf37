#include "ir/onnx/packed_model.h"

#include <array>

#include "absl/strings/numbers.h"
#include "ir/error.h"
#include "ir/onnx/proto.h"
#include "ir/onnx/tensor_proto.h"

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
    proto.set_data_location(pb::TensorProto::EXTERNAL);
    for (const auto& [key, value] : {std::pair("location", std::string("weights.bin")),
                                     {"offset", absl::StrCat(offset)},
                                     {"length", absl::StrCat(bytes)}}) {
      auto& entry = *proto.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    const int64_t padded = RoundUp(bytes, std::ssize(kPadding));
    packed.weights.push_back(data->second.view());
    packed.weights.emplace_back(kPadding.data(), padded - bytes);
    offset += padded;
  }
  // UnpackModel makes one message of it all.
  if (message.ByteSizeLong() + offset > kMaxMessageBytes)
    throw Unsupported("a plan holds a model of at most 2 GB");
  packed.message = message.SerializeAsString();
  return packed;
}

std::shared_ptr<const SourceModel> UnpackModel(std::string_view message,
                                               const MappedFile& weights) {
  pb::ModelProto model;
  if (!model.ParseFromString(message)) throw InvalidInput("it holds no ONNX model");
  for (pb::TensorProto& proto : *model.mutable_graph()->mutable_initializer()) {
    if (proto.data_location() != pb::TensorProto::EXTERNAL) continue;
    std::string_view data = weights.bytes;
    for (const auto& entry : proto.external_data()) {
      size_t count = 0;
      if (!absl::SimpleAtoi(entry.value(), &count)) continue;
      if (entry.key() == "offset") data.remove_prefix(std::min(count, data.size()));
      if (entry.key() == "length") data = data.substr(0, count);
    }
    proto.clear_data_location();
    proto.set_raw_data(data);
  }
  if (model.ByteSizeLong() > kMaxMessageBytes) throw Unsupported("its model is over 2 GB");
  return SourceModel::FromBytes(model.SerializeAsString());
}

}  // namespace opf
