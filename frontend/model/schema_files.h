// ONNX's .proto file, which the build embeds into the library as text.
#pragma once

#include <span>

namespace opf {

struct SchemaFile {
  const char* name;
  const char* text;
};

std::span<const SchemaFile> SchemaFiles();

}  // namespace opf
