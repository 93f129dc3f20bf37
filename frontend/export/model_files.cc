#include "frontend/export/model_files.h"

#include <algorithm>
#include <array>

#include "frontend/tensors/tensor_proto.h"
#include "google/protobuf/io/coded_stream.h"
#include "support/error.h"

namespace opf {
namespace {

constexpr int64_t kMaxEmbeddedTensorBytes = 1024;
constexpr int64_t kDataAlignment = 4096;

// Beside `path`, and never a file that the source still needs afterwards.
Path ChooseDataFile(const Path& path, const SourceModel& source) {
  namespace fs = std::filesystem;
  const auto entry = [](const Path& file) {
    return fs::weakly_canonical(fs::absolute(file).parent_path()) / file.filename();
  };
  const bool replaces_source = source.path() && entry(*source.path()) == entry(path);
  for (int attempt = 0;; ++attempt) {
    Path file =
        absl::StrCat(path.string(), attempt == 0 ? "" : absl::StrCat(".", attempt), ".data");
    const bool needed =
        std::ranges::count(source.data_files(), fs::weakly_canonical(entry(file))) > 0;
    if (replaces_source || !needed) return file;
  }
}

void StoreExternally(const Tensor& tensor, const Path& name, PendingFile& file,
                     pb::TensorProto& proto) {
  file.Append(std::string(RoundUp(file.size(), kDataAlignment) - file.size(), '\0'));
  LocateData(name.filename().string(), file.size(), tensor.bytes(), proto);
  file.Append(tensor.view());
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
  file.Append(model.SerializeAsString());
  file.Append(FieldHeader(pb::ModelProto::kGraphFieldNumber, bytes));
  file.Append(graph.SerializeAsString());
  for (size_t i = 0; i < data.size(); ++i) {
    file.Append(headers[i]);
    if (data[i].has_value()) file.Append(data[i].view());
  }
}

}  // namespace

WrittenFiles WriteModelFiles(pb::ModelProto model, const std::vector<Tensor>& data,
                             const SourceModel& source, const Path& path) {
  constexpr int64_t kTensorOverhead = 16;
  auto total = static_cast<int64_t>(model.ByteSizeLong());
  for (const Tensor& tensor : data) total += tensor.bytes() + kTensorOverhead;
  const bool external = !source.data_files().empty() || total > kMaxMessageBytes;

  PendingFile model_file(path);
  std::optional<PendingFile> data_file;
  const Path data_path = ChooseDataFile(path, source);
  std::vector<Tensor> embedded = data;
  for (size_t i = 0; i < data.size(); ++i) {
    if (!external || data[i].bytes() <= kMaxEmbeddedTensorBytes) continue;
    StoreExternally(data[i], data_path, data_file ? *data_file : data_file.emplace(data_path),
                    *model.mutable_graph()->mutable_initializer(static_cast<int>(i)));
    embedded[i] = {};
  }
  WriteModel(std::move(model), embedded, model_file);
  // Both files are complete before either replaces an old one.
  model_file.Close();
  WrittenFiles written{.bytes = model_file.size()};
  if (data_file) {
    data_file->Commit();
    written.bytes += data_file->size();
    written.data_file = data_path;
  }
  model_file.Commit();
  return written;
}

}  // namespace opf
