// From a graph back to a standard ONNX file.
#pragma once

#include <map>
#include <string>

#include "frontend/import/importer.h"

namespace opf {

// The versions of operator sets, by domain.
using OpsetImports = std::map<std::string, int64_t>;

struct ExportSummary {
  // How many nodes of each type, those in functions and subgraphs too.
  std::map<std::string, int> operators;
  int functions = 0;
  int64_t bytes = 0;
  std::optional<Path> data_file;
};

// Writes a graph that was imported from `source`, with that model's interface, metadata, opset
// and IR version. A fusion becomes a model-local function where the IR version has them. The
// weights go to a second file if the source's did, or if they do not fit one message. `imports`
// has the versions of operator sets that the source may lack.
ExportSummary Export(const Imported& imported, const SourceModel& source, const Path& path,
                     const OpsetImports& imports = {});

// The model that Export would write, in memory.
std::shared_ptr<const SourceModel> ExportToMemory(const Imported& imported,
                                                  const SourceModel& source,
                                                  const OpsetImports& imports = {});

}  // namespace opf
