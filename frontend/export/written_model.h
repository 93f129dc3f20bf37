// A graph as ONNX's messages, before it becomes a file, a model in memory or a body.
#pragma once

#include <vector>

#include "frontend/export/exporter.h"
#include "frontend/model/proto.h"

namespace opf {

struct WrittenModel {
  pb::ModelProto proto;
  // Of the graph's initializers, in order. A tensor of strings has none here, but holds its own.
  std::vector<Tensor> data;
};

WrittenModel WriteGraph(const Imported& imported, const SourceModel& source,
                        const OpsetImports& imports = {});

}  // namespace opf
