#pragma once

#include <string>

#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"

namespace opf {

// A table in constant memory, and the member of `Tile` that reads it.
struct TableSources {
  std::string tables, members;

  template <class Entries>
  void Add(std::string_view type, std::string_view name, const Entries& entries) {
    absl::SubstituteAndAppend(&tables, "__constant__ const $0 k$1[] = {$2};\n", type, name,
                              absl::StrJoin(entries, ", "));
    absl::SubstituteAndAppend(&members, "  static const $0& $1(u32 i) { return k$1[i]; }\n", type,
                              name);
  }
};

}  // namespace opf
