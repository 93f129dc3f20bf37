#pragma once

#include <string>

namespace opf {

// A graph of primitives in the text form. On small whole numbers its arithmetic is exact, or nearly
// so, in whatever order it is done.
std::string RandomGraph(int seed);

}  // namespace opf
