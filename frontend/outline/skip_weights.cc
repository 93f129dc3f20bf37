#include "frontend/outline/skip_weights.h"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/model/proto.h"
#include "frontend/tensors/tensor_proto.h"
#include "google/protobuf/io/coded_stream.h"

namespace opf {
namespace {

enum class Message { kModel, kGraph, kNode, kAttribute, kTensor };
enum WireType : uint32_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };
constexpr uint32_t kWireTypeBits = 3;

struct WireField {
  uint32_t tag = 0;
  int64_t payload = 0, end = 0;  // Offsets in the file. Only a delimited one has a payload.

  int number() const { return static_cast<int>(tag >> kWireTypeBits); }
};

std::optional<WireField> FieldAt(const FileReader& file, int64_t offset, int64_t end) {
  constexpr int64_t kMostHeaderBytes = 15;
  const std::string bytes = file.Text(offset, std::min(kMostHeaderBytes, end - offset));
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  const uint32_t tag = stream.ReadTag();
  const uint32_t type = tag % (1U << kWireTypeBits);
  uint64_t value = 0;
  const bool is_fixed = type == kFixed32 || type == kFixed64;
  const bool is_read = is_fixed
                           ? stream.Skip(type == kFixed32 ? 4 : 8)
                           : (type == kVarint || type == kDelimited) && stream.ReadVarint64(&value);
  const int64_t payload = offset + stream.CurrentPosition();
  const uint64_t length = type == kDelimited ? value : 0;
  if (tag == 0 || !is_read || std::cmp_greater(length, end - payload)) return std::nullopt;
  return WireField{tag, payload, payload + static_cast<int64_t>(length)};
}

void AppendVarint(uint64_t value, std::string& out) {
  std::array<uint8_t, 10> bytes{};
  out.append(bytes.data(),
             google::protobuf::io::CodedOutputStream::WriteVarint64ToArray(value, bytes.data()));
}

// The message in a field, if it may hold weights.
std::optional<Message> InnerMessage(Message outer, int field, std::string_view attribute) {
  using enum Message;
  if (outer == kModel && field == pb::ModelProto::kGraphFieldNumber) return kGraph;
  if (outer == kGraph && field == pb::GraphProto::kNodeFieldNumber) return kNode;
  if (outer == kGraph && field == pb::GraphProto::kInitializerFieldNumber) return kTensor;
  if (outer == kNode && field == pb::NodeProto::kAttributeFieldNumber) return kAttribute;
  if (outer == kAttribute && field == pb::AttributeProto::kGFieldNumber) return kGraph;
  if (attribute == "value" && field == pb::AttributeProto::kTFieldNumber) return kTensor;
  return std::nullopt;
}

bool HoldsNumbers(int field) {
  using Tensor = pb::TensorProto;
  return field == Tensor::kRawDataFieldNumber || field == Tensor::kFloatDataFieldNumber ||
         field == Tensor::kDoubleDataFieldNumber || field == Tensor::kInt32DataFieldNumber ||
         field == Tensor::kInt64DataFieldNumber || field == Tensor::kUint64DataFieldNumber;
}

std::optional<std::string> SkipWeightsOf(const FileReader& file, int64_t offset, int64_t end,
                                         Message message, int depth) {
  constexpr int kMostDepth = 100;
  if (depth > kMostDepth) return std::nullopt;
  std::string kept;
  std::string attribute;
  bool has_lost_data = false;
  while (offset < end) {
    const std::optional<WireField> field = FieldAt(file, offset, end);
    if (!field) return std::nullopt;
    const int64_t length = field->end - field->payload;
    if (message == Message::kAttribute && field->number() == pb::AttributeProto::kNameFieldNumber)
      attribute = file.Text(field->payload, length);
    const bool is_large = length > kMostKeptBytes;
    const std::optional<Message> inner = InnerMessage(message, field->number(), attribute);
    if (is_large && inner) {
      const std::optional<std::string> rest =
          SkipWeightsOf(file, field->payload, field->end, *inner, depth + 1);
      if (!rest) return std::nullopt;
      AppendVarint(field->tag, kept);
      AppendVarint(rest->size(), kept);
      kept += *rest;
    } else if (is_large && message == Message::kTensor && HoldsNumbers(field->number())) {
      has_lost_data = true;
    } else {
      kept += file.Text(offset, field->end - offset);
    }
    offset = field->end;
  }
  if (!has_lost_data) return kept;
  pb::TensorProto mark;
  mark.set_data_location(pb::TensorProto::EXTERNAL);
  return kept + mark.SerializeAsString();
}

}  // namespace

std::optional<std::string> SkipWeights(const FileReader& model) {
  if (model.size() > kMaxMessageBytes) return std::nullopt;
  return SkipWeightsOf(model, 0, model.size(), Message::kModel, 0);
}

}  // namespace opf
