#include "frontend/tensors/tensor_proto.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/numbers.h"
#include "frontend/model/proto.h"
#include "support/error.h"
#include "support/pending_file.h"

namespace opf {
namespace {

bool IsWithin(const Path& file, const Path& folder) {
  const Path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

int64_t ParseCount(const std::string& key, const std::string& text) {
  int64_t count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < 0) {
    throw InvalidInput("its external data ", key, " is ", Quoted(text));
  }
  return count;
}

void ExpectBytes(int64_t actual, DType dtype, const Ints& sizes) {
  if (actual != ByteSize(dtype, sizes)) {
    throw InvalidInput("it holds ", actual, " bytes, where ", dtype, ToString(sizes), " needs ",
                       ByteSize(dtype, sizes));
  }
}

void CheckWithinFile(const std::string& location, int64_t offset, int64_t bytes, int64_t size) {
  if (offset <= size - bytes) return;
  throw InvalidInput("its ", bytes, " bytes at offset ", offset, " lie past the end of ",
                     Quoted(location), ", which has ", size);
}

// Each entry of a typed field holds one element in its low bytes, or one byte of packed elements.
template <class Field>
Tensor FromField(const Field& field, DType dtype, const Ints& sizes) {
  const int width = std::clamp<int>(ByteWidth(dtype), 1, sizeof(field[0]));
  ExpectBytes(int64_t{field.size()} * width, dtype, sizes);
  Tensor tensor(dtype, sizes);
  std::byte* to = tensor.mutable_data();
  for (const auto& entry : field) {
    std::memcpy(to, &entry, width);
    to += width;
  }
  return tensor;
}

Tensor FromTypedFields(const pb::TensorProto& proto, DType dtype, const Ints& sizes) {
  switch (proto.data_type()) {
    case pb::TensorProto::FLOAT:
    case pb::TensorProto::COMPLEX64: return FromField(proto.float_data(), dtype, sizes);
    case pb::TensorProto::DOUBLE:
    case pb::TensorProto::COMPLEX128: return FromField(proto.double_data(), dtype, sizes);
    case pb::TensorProto::INT64: return FromField(proto.int64_data(), dtype, sizes);
    case pb::TensorProto::UINT32:
    case pb::TensorProto::UINT64: return FromField(proto.uint64_data(), dtype, sizes);
    default: return FromField(proto.int32_data(), dtype, sizes);
  }
}

Tensor TakeData(pb::TensorProto& proto, ExternalData& external) {
  const auto dtype = static_cast<DType>(proto.data_type());
  const Ints sizes(proto.dims().begin(), proto.dims().end());
  if (BitWidth(dtype) == 0) throw Unsupported("the type ", dtype, " is not supported");
  if (sizes.size() > kMaxRank) throw Unsupported("it has more than ", kMaxRank, " axes");
  for (const int64_t size : sizes) {
    if (size < 0) throw InvalidInput("it has the negative dimension ", size);
  }
  if (proto.data_location() == pb::TensorProto::EXTERNAL) return external.Read(proto, dtype, sizes);
  if (!proto.has_raw_data()) return FromTypedFields(proto, dtype, sizes);
  ExpectBytes(std::ssize(proto.raw_data()), dtype, sizes);
  const std::shared_ptr<std::string> bytes(proto.release_raw_data());
  return {dtype, sizes, std::shared_ptr<const void>(bytes, bytes->data())};
}

}  // namespace

Path ExternalData::Resolve(const std::string& location) const {
  namespace fs = std::filesystem;
  if (!model_)
    throw InvalidInput("its data is in the file ", Quoted(location), "; load it by path");
  // In a download cache, the model and its data are both links into one folder of blobs.
  const Path folder = fs::canonical(fs::absolute(*model_).parent_path());
  const Path real_folder = fs::canonical(*model_).parent_path();
  for (const Path& base : {folder, real_folder}) {
    std::error_code missing;
    Path file = fs::canonical(base / location, missing);
    const bool inside = missing || IsWithin(file, folder) || IsWithin(file, real_folder);
    if (!inside || !IsWithin((base / location).lexically_normal(), base)) {
      throw InvalidInput("its data file ", Quoted(location), " is outside the model's folder");
    }
    if (!missing) return file;
  }
  throw InvalidInput("its data file ", Quoted(location), " does not exist");
}

std::shared_ptr<const void> ExternalData::Snapshot(const std::string& location, int64_t offset,
                                                   int64_t bytes) {
  const Path path = Resolve(location);
  std::weak_ptr<const void>& known = snapshots_[{path, offset, bytes}];
  if (std::shared_ptr<const void> data = known.lock()) return data;
  const FileReader file(path);
  if (files_.try_emplace(path, file.version()).first->second != file.version())
    throw InvalidInput("its data file ", Quoted(location), " changed while it was read");
  CheckWithinFile(location, offset, bytes, file.size());
  std::shared_ptr<const void> data = file.Snapshot(offset, bytes);
  known = data;
  return data;
}

Tensor ExternalData::Read(const pb::TensorProto& proto, DType dtype, const Ints& sizes) {
  std::string location;
  int64_t offset = 0;
  const int64_t length = ByteSize(dtype, sizes);
  for (const auto& entry : proto.external_data()) {
    if (entry.key() == "location") location = entry.value();
    if (entry.key() == "offset") offset = ParseCount(entry.key(), entry.value());
    if (entry.key() == "length") ExpectBytes(ParseCount(entry.key(), entry.value()), dtype, sizes);
  }
  if (!only_) return {dtype, sizes, Snapshot(location, offset, length)};
  CheckWithinFile(location, offset, length, std::ssize(only_->bytes));
  const char* start = only_->bytes.data() + offset;
  const bool aligned = offset % std::max(ByteWidth(dtype), 1) == 0;
  if (!aligned || length == 0) return Tensor::CopyOf(dtype, sizes, start);
  return {dtype, sizes, std::shared_ptr<const void>(only_->owner, start)};
}

std::vector<Path> ExternalData::files() const {
  if (only_ && !only_->path.empty()) return {only_->path};
  std::vector<Path> paths;
  paths.reserve(files_.size());
  for (const auto& [path, version] : files_) paths.push_back(path);
  return paths;
}

Tensor TakeTensor(pb::TensorProto& proto, ExternalData& external) {
  try {
    Tensor tensor = TakeData(proto, external);
    pb::TensorProto description;
    description.set_name(proto.name());
    DescribeTensor(tensor, description);
    if (proto.has_doc_string()) description.set_doc_string(proto.doc_string());
    description.mutable_metadata_props()->Swap(proto.mutable_metadata_props());
    proto.Swap(&description);
    return tensor;
  } catch (const Error& error) {
    throw error.Within("tensor ", Quoted(proto.name()));
  }
}

Tensor ReadTensor(const pb::TensorProto& proto) {
  pb::TensorProto copy = proto;
  ExternalData none;
  return TakeTensor(copy, none);
}

void DescribeTensor(const Tensor& tensor, pb::TensorProto& proto) {
  proto.set_data_type(static_cast<int>(tensor.dtype()));
  proto.mutable_dims()->Assign(tensor.sizes().begin(), tensor.sizes().end());
}

void StoreTensor(const Tensor& tensor, pb::TensorProto& proto) {
  DescribeTensor(tensor, proto);
  proto.set_raw_data(tensor.view());
}

void LocateData(const std::string& file, int64_t offset, int64_t bytes, pb::TensorProto& proto) {
  proto.set_data_location(pb::TensorProto::EXTERNAL);
  for (const auto& [key, value] : {std::pair("location", file),
                                   {"offset", absl::StrCat(offset)},
                                   {"length", absl::StrCat(bytes)}}) {
    auto& entry = *proto.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }
}

NamedTensor ReadTensorFile(const Path& path) {
  const FileBytes file = FileBytes::Read(path);
  pb::TensorProto proto;
  if (std::ssize(file.bytes) > kMaxMessageBytes || !proto.ParseFromString(file.bytes) ||
      !proto.has_data_type()) {
    throw InvalidInput(Quoted(path.string()), " is truncated or not an ONNX tensor");
  }
  try {
    ExternalData external(path);
    Tensor tensor = TakeTensor(proto, external);
    return {proto.name(), std::move(tensor)};
  } catch (const Error& error) {
    throw error.Within(Quoted(path.string()));
  }
}

std::optional<Path> DataFileOfTensor(const Path& path) {
  constexpr int64_t kMostBytesWithoutData = 1 << 16;
  const FileReader file(path);
  pb::TensorProto proto;
  if (file.size() > kMostBytesWithoutData || !proto.ParseFromString(file.Text(0, file.size())) ||
      proto.data_location() != pb::TensorProto::EXTERNAL) {
    return std::nullopt;
  }
  ExternalData external(path);
  TakeTensor(proto, external);
  return external.files().front();
}

void WriteTensorFile(const NamedTensor& named, PendingFile& file) {
  constexpr int64_t kHeaderRoom = 1 << 16;
  if (named.tensor.bytes() > kMaxMessageBytes - kHeaderRoom) {
    throw InvalidInput(Quoted(named.name), " has ", named.tensor.bytes(),
                       " bytes, more than a .pb file holds; use the format npy");
  }
  pb::TensorProto proto;
  proto.set_name(named.name);
  StoreTensor(named.tensor, proto);
  file.Append(proto.SerializeAsString());
}

}  // namespace opf
