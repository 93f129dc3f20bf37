// A small model, with inputs, that shows the mismatch of a large one.
#pragma once

#include <optional>

#include "diagnostics/compare/expected_outputs.h"

namespace opf {

struct Reproducer {
  Path model;  // Its inputs are input_N.pb beside it.
  Origins nodes;
  // What `compare` needs to show it, besides the flags that hold for any model.
  std::vector<std::string> flags;
};

// A folder that holds files already is an error, since they would be overwritten or read as inputs.
void CheckReproducerFolder(const Path& folder);

// Takes `nodes`, and then more and more of their neighbours until those mismatch by themselves, on
// the values that they read in the unfused model. Writes into the options' folder, or nothing if
// they never do. With `expects_unfused`, their unfused results are the expected outputs.
std::optional<Reproducer> WriteReproducer(const Referee& referee, const Origins& nodes,
                                          bool expects_unfused);

}  // namespace opf
