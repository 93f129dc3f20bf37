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

// The data files beside a model. Each is mapped once.
class ExternalData {
 public:
  // Without a model path, every external tensor is an error.
  explicit ExternalData(std::optional<Path> model = {}) : model_(std::move(model)) {}
  // Whatever location a tensor names, its data is in `only`.
  explicit ExternalData(MappedFile only) : only_(std::move(only)) {}

  Tensor Read(const opfuse_onnx::TensorProto& proto, DType dtype, const Ints& sizes);
  std::vector<Path> files() const;

 private:
  Path Resolve(const std::string& location) const;
  const MappedFile& Open(const Path& path);

  std::optional<Path> model_;
  std::optional<MappedFile> only_;
  std::map<Path, MappedFile> files_;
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
void WriteTensorFile(const NamedTensor& named, const Path& path);

// Protobuf cannot write or read a larger message.
inline constexpr int64_t kMaxMessageBytes = (int64_t{1} << 31) - 1;
inline constexpr int kMaxRank = 32;

}  // namespace opf
