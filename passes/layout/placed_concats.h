// A Concat along the outermost axis needs no kernel: its parts are stored into their places. So a
// cache that grows along that axis is not copied, where the caller keeps it in one buffer.
#pragma once

#include "passes/pass.h"

namespace opf {

// Takes such Concats out of the fusions that would only copy their parts.
Pass PlaceConcatsPass();

}  // namespace opf
