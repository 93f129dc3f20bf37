#include "frontend/export/model_files.h"

#include <array>
#include <map>

#include "frontend/export/data_file.h"
#include "frontend/model/own_files.h"
#include "frontend/tensors/tensor_proto.h"
#include "google/protobuf/io/coded_stream.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int64_t kMaxEmbeddedTensorBytes = 1024;
constexpr int64_t kDataAlignment = 4096;

// Moves the large tensors out of `data`, and into a file that their initializers then name.
void StoreExternally(std::vector<Tensor>& data, const SourceModel& source, const Path& path,
                     const Readers& readers, pb::GraphProto& graph, std::optional<DataFile>& file) {
  static constexpr std::array<char, kDataAlignment> kPadding{};
  std::vector<std::string_view> pieces;
  std::map<int, int64_t> offsets;
  int64_t end = 0;
  for (int i = 0; i < std::ssize(data); ++i) {
    if (data[i].bytes() <= kMaxEmbeddedTensorBytes) continue;
    offsets[i] = RoundUp(end, kDataAlignment);
    pieces.emplace_back(kPadding.data(), offsets[i] - end);
    pieces.push_back(data[i].view());
    end = offsets[i] + data[i].bytes();
  }
  if (offsets.empty()) return;
  const bool replaces_source = source.path() && IsSameEntry(*source.path(), path);
  const Path name = file.emplace(path, std::move(pieces), readers, replaces_source).path();
  for (const auto& [i, offset] : offsets) {
    LocateData(name.filename().string(), offset, data[i].bytes(), *graph.mutable_initializer(i));
    data[i] = {};
  }
}

// What precedes the `bytes` of a message's field.
std::string FieldHeader(int number, int64_t bytes) {
  using Coded = google::protobuf::io::CodedOutputStream;
  constexpr uint32_t kLengthDelimited = 2;
  std::array<uint8_t, 16> header{};
  uint8_t* length = Coded::WriteTagToArray(number * 8 + kLengthDelimited, header.data());
  return {header.data(), Coded::WriteVarint64ToArray(bytes, length)};
}

// `data` is the raw_data of each initializer. It goes straight to the file, because copying it into
// the message and out again would take longer than all the rest of optimizing.
void WriteModel(pb::ModelProto model, const std::vector<Tensor>& data, PendingFile& file) {
  pb::GraphProto graph = std::move(*model.mutable_graph());
  model.clear_graph();
  std::vector<std::string> headers;
  int64_t bytes = 0;
  for (const Tensor& tensor : data) {
    std::string fields = graph.initializer(static_cast<int>(headers.size())).SerializeAsString();
    const int64_t raw = tensor.has_value() ? tensor.bytes() : 0;
    if (tensor.has_value()) fields += FieldHeader(pb::TensorProto::kRawDataFieldNumber, raw);
    headers.push_back(
        FieldHeader(pb::GraphProto::kInitializerFieldNumber, std::ssize(fields) + raw) + fields);
    bytes += std::ssize(headers.back()) + raw;
  }
  graph.clear_initializer();
  bytes += static_cast<int64_t>(graph.ByteSizeLong());
  if (bytes + static_cast<int64_t>(model.ByteSizeLong()) > kMaxMessageBytes) {
    throw Unsupported("the model's nodes and subgraphs alone take more than 2 GB");
  }
  // Small pieces are written together.
  constexpr int64_t kLargePiece = 64 << 10;
  std::string waiting = model.SerializeAsString() +
                        FieldHeader(pb::ModelProto::kGraphFieldNumber, bytes) +
                        graph.SerializeAsString();
  for (size_t i = 0; i < data.size(); ++i) {
    const std::string_view raw = data[i].has_value() ? data[i].view() : "";
    waiting += headers[i];
    if (std::ssize(waiting) + std::ssize(raw) < kLargePiece) {
      waiting += raw;
    } else {
      file.Append(std::exchange(waiting, {}));
      file.Append(raw);
    }
  }
  file.Append(waiting);
}

}  // namespace

WrittenFiles WriteModelFiles(pb::ModelProto model, const std::vector<Tensor>& data,
                             const SourceModel& source, const Path& path) {
  constexpr int64_t kTensorOverhead = 16;
  auto total = static_cast<int64_t>(model.ByteSizeLong());
  for (const Tensor& tensor : data) total += tensor.bytes() + kTensorOverhead;
  const bool had_external_data = source.path() && !source.data_files().empty();

  const Readers readers = Readers::Of(FilesOf(source));
  // First, so that it is last to go: it may hold signals back until both files are removed.
  PendingFile model_file(path, readers);
  std::optional<DataFile> data_file;
  std::vector<Tensor> embedded = data;
  if (had_external_data || total > kMaxMessageBytes)
    StoreExternally(embedded, source, path, readers, *model.mutable_graph(), data_file);
  WriteModel(std::move(model), embedded, model_file);
  if (!data_file) {
    model_file.Commit();
    return {model_file.size()};
  }
  data_file->CommitWith(model_file);
  return {model_file.size() + data_file->size(), data_file->path()};
}

}  // namespace opf
