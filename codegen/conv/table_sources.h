#pragma once

#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"

namespace opf {

// A table, and the member of `Tile` that reads it.
struct TableSources {
  std::string tables, members;

  template <class Entries>
  void Add(std::string_view type, std::string_view name, const Entries& entries,
           std::string_view space = "__constant__") {
    absl::SubstituteAndAppend(&tables, "$3 const $0 k$1[] = {$2};\n", type, name,
                              absl::StrJoin(entries, ", "), space);
    absl::SubstituteAndAppend(&members, "  static const $0& $1(u32 i) { return k$1[i]; }\n", type,
                              name);
  }
};

}  // namespace opf
