// The files of the report's page, which the build embeds: those of this folder, and dagre.js.
#pragma once

#include <span>
#include <string_view>

namespace opf {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

std::span<const PageFile> PageFiles();

}  // namespace opf
