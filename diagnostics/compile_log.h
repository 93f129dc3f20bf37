// What the compiler decided while a program was built and run.
#pragma once

#include <memory>

#include "engine/pipelines.h"

namespace opf {

struct CompileLog {
  // Of the first compilation, before the tuner has tried others.
  Graph graph;
  std::vector<Remark> remarks;
  // A run overflowed fp16, and the model was compiled again for tf32.
  bool has_widened = false;

  // The same options, under which compilations are logged. The log must outlive them.
  Options Watching(Options options);
};

}  // namespace opf
