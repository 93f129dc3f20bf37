#include "runtime/cuda/launch_range.h"

#include <nvtx3/nvToolsExt.h>

#include "support/error.h"

namespace opf {

LaunchRange::LaunchRange(const Launch& launch) {
  const Origins nodes = launch.nodes();
  std::string label = launch.name();
  if (!nodes.empty()) absl::StrAppend(&label, " ", Quoted(nodes.front()->name));
  if (nodes.size() > 1) absl::StrAppend(&label, " to ", Quoted(nodes.back()->name));
  nvtxRangePushA(label.c_str());
}

LaunchRange::~LaunchRange() { nvtxRangePop(); }

}  // namespace opf
