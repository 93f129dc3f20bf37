// Exporters name a size that follows from others by its formula, such as `past + sequence`.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ir/sizes/dim.h"

namespace opf {

// Reads names and whole numbers joined by +, -, * and //, with brackets. Nothing if `text` is not
// such a formula, or if it divides by zero or overflows.
std::optional<Dim> EvaluateFormula(std::string_view text,
                                   const std::function<Dim(const std::string&)>& size_of);

}  // namespace opf
