// An ONNX file, checked and held in memory. It never changes, and each import starts from it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph/graph.h"
#include "support/files.h"

namespace opfuse_onnx {
class ModelProto;
}

namespace opf {

class ExternalData;

struct Port {
  std::string name;
  Type type;
  Tensor default_value;  // Of an input that is an overridable initializer.
};

class SourceModel {
 public:
  static std::shared_ptr<const SourceModel> Load(const Path& path);
  // `data` holds all of its external data, if it has any.
  static std::shared_ptr<const SourceModel> FromBytes(std::string_view bytes,
                                                      std::optional<FileBytes> data = {});
  // A copy in which the functions of `text`, in ONNX's text format, are the bodies of operators.
  std::shared_ptr<const SourceModel> WithDefinitions(std::string_view text) const;
  // A copy whose standard operators are those of a newer opset.
  std::shared_ptr<const SourceModel> WithOpset(int opset) const;
  // Another model that counts as read from the same files. `weights` has the data of those
  // initializers of `edited` that hold none.
  std::shared_ptr<const SourceModel> Derived(opfuse_onnx::ModelProto edited,
                                             std::map<std::string, Tensor> weights) const;

  // Local functions are inlined and the nodes sorted. The data of the main graph's initializers
  // has moved to `initializers`.
  const opfuse_onnx::ModelProto& proto() const { return *proto_; }
  const std::map<std::string, Tensor>& initializers() const { return initializers_; }
  const Origins& nodes() const { return nodes_; }
  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  int opset() const { return opset_; }
  // A name such as `None` that several sizes have, with the names of their own that those got.
  const std::multimap<std::string, std::string>& placeholders() const { return placeholders_; }

  const std::optional<Path>& path() const { return path_; }
  const std::vector<Path>& data_files() const { return data_files_; }

  // What ONNX's own inference says of a value, for nodes that are not lowered.
  Type InferredType(const std::string& name) const;

 private:
  SourceModel(std::string_view bytes, std::optional<Path> path, ExternalData external);
  SourceModel(const SourceModel& source, opfuse_onnx::ModelProto edited,
              std::map<std::string, Tensor> weights);
  void Normalize(ExternalData& external);
  void DescribePorts();
  // What ONNX's inference needs: `proto` with the data of its small constants.
  opfuse_onnx::ModelProto WithShapeOperands() const;

  std::shared_ptr<opfuse_onnx::ModelProto> proto_;
  std::map<std::string, Tensor> initializers_;
  Origins nodes_;
  std::vector<Port> inputs_, outputs_;
  std::multimap<std::string, std::string> placeholders_;
  int opset_ = 0;
  std::optional<Path> path_;
  std::vector<Path> data_files_;
  mutable std::mutex inference_mutex_;
  mutable std::optional<std::map<std::string, Type>> inferred_types_;
};

// The names of `nodes`, and of all nodes in their subgraphs.
std::vector<std::string> NamesWithSubgraphs(const Origins& nodes);

}  // namespace opf
