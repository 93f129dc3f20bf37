// Tensors to and from TensorProto messages and files, with external data.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "ir/tensor/tensor.h"
#include "support/files.h"

namespace opfuse_onnx {
class TensorProto;
}

namespace opf {

class PendingFile;

// The data files beside a model. A tensor is a snapshot, which later changes to its file miss.
class ExternalData {
 public:
  // Without a model path, every external tensor is an error.
  explicit ExternalData(std::optional<Path> model = {}) : model_(std::move(model)) {}
  // Whatever location a tensor names, its data is in `only`, which must never change.
  explicit ExternalData(FileBytes only) : only_(std::move(only)) {}

  Tensor Read(const opfuse_onnx::TensorProto& proto, DType dtype, const Ints& sizes);
  std::vector<Path> files() const;

 private:
  Path Resolve(const std::string& location) const;
  std::shared_ptr<const void> Snapshot(const std::string& location, int64_t offset, int64_t bytes);

  std::optional<Path> model_;
  std::optional<FileBytes> only_;
  std::map<Path, FileReader::Version> files_;
  // By file, offset and length, since tied weights name the same bytes.
  std::map<std::tuple<Path, int64_t, int64_t>, std::weak_ptr<const void>> snapshots_;
};

// Moves the data out of `proto`, without a copy where it can.
Tensor TakeTensor(opfuse_onnx::TensorProto& proto, ExternalData& external);
Tensor ReadTensor(const opfuse_onnx::TensorProto& proto);

// Sets the element type and the dims alone.
void DescribeTensor(const Tensor& tensor, opfuse_onnx::TensorProto& proto);
void StoreTensor(const Tensor& tensor, opfuse_onnx::TensorProto& proto);
// Says where in an external file the data is.
void LocateData(const std::string& file, int64_t offset, int64_t bytes,
                opfuse_onnx::TensorProto& proto);

struct NamedTensor {
  std::string name;
  Tensor tensor;
};
NamedTensor ReadTensorFile(const Path& path);
// Where such a file keeps its data, if not in itself.
std::optional<Path> DataFileOfTensor(const Path& path);
void WriteTensorFile(const NamedTensor& named, PendingFile& file);

// Protobuf cannot write or read a larger message.
inline constexpr int64_t kMaxMessageBytes = (int64_t{1} << 31) - 1;
inline constexpr int kMaxRank = 32;

}  // namespace opf
