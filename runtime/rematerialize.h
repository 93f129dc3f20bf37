// Preparation can blow a few constants up to the size of an activation, as a mask or a table of
// positions. Where there is a plan for each of many shapes, those would fill the GPU.
#pragma once

#include "ir/plan/plan.h"

namespace opf {

// Makes each run compute such values again, as temporaries. Needs no GPU.
Plan RematerializeExpansions(Plan plan);

}  // namespace opf
