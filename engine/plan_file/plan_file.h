// The file that `opfuse compile` writes. docs/architecture.md gives its format.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/model/source_model.h"
#include "frontend/tensors/tensor_proto.h"
#include "runtime/cache/artifacts.h"
#include "runtime/cuda/memory_pool.h"

namespace opf {

// Options by name and value, in the order in which they were set.
using Settings = std::vector<std::pair<std::string, std::string>>;

// Compiling the model with the settings and the examples asks for exactly these artifacts. An
// ONNX file counts as a plan with a model and nothing else.
struct PlanFile {
  std::shared_ptr<const SourceModel> model;
  Settings settings;
  // Only their shapes are written. Those in a file of opfuse 0.1.0 may have data.
  std::vector<NamedTensor> examples;
  std::shared_ptr<const Artifacts> artifacts;
  // The file holds the model as it was before these, and their texts.
  std::vector<std::string> definitions;
  std::shared_ptr<const SourceModel> undefined_model;
  // Data chooses the stages, so they are loaded by the first run that reaches them.
  bool depends_on_data = false;
  // The caller's, for engines. No file holds it.
  std::shared_ptr<const DeviceAllocator> allocator;

  const SourceModel& model_as_loaded() const {
    return definitions.empty() ? *model : *undefined_model;
  }
  void Define(std::string_view text);
  // All that a compiled plan depends on, besides the model and the device.
  std::string SettingsText() const;
};

inline constexpr uint32_t kPlanFormat = 1;

// Whether the bytes begin as a plan file does, and as no ONNX model can.
bool IsPlanFile(std::string_view bytes);
// The plan keeps the bytes, so they must never change.
PlanFile ReadPlanFile(const FileBytes& file);
// Returns its size. A failure leaves an existing file whole.
int64_t WritePlanFile(const PlanFile& plan, const Path& path);

}  // namespace opf
