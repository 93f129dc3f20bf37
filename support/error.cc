#include "support/error.h"

#include "absl/strings/escaping.h"

namespace opf {

std::string Quoted(std::string_view name) {
  return absl::StrCat("'", absl::Utf8SafeCHexEscape(name), "'");
}

}  // namespace opf
