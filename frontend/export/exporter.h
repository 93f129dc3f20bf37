// From a graph back to a standard ONNX file.
#pragma once

#include <map>
#include <string>

#include "frontend/import/importer.h"

namespace opf {

struct ExportSummary {
  std::map<std::string, int> operators;  // How many nodes of each type, those in functions too.
  int functions = 0;
  int64_t bytes = 0;
  std::optional<Path> data_file;
};

// Writes a graph that was imported from `source`, with that model's interface, metadata, opset
// and IR version. A fusion becomes a model-local function where the IR version has them. The
// weights go to a second file if the source's did, or if they do not fit one message. `imports`
// has the versions of operator sets that the source may lack.
ExportSummary Export(const Imported& imported, const SourceModel& source, const Path& path,
                     const std::map<std::string, int64_t>& imports = {});

}  // namespace opf
