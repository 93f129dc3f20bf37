// CUDA's shared libraries are opened on first use, so that everything else works without them.
#pragma once

#include <string>

namespace opf {

class CudaLibrary {
 public:
  // Looks on the loader's path, then in $CUDA_HOME, the build's toolkit and /usr/local/cuda.
  explicit CudaLibrary(std::string file);

  void* Find(const char* symbol) const;
  void* handle() const { return handle_; }

 private:
  std::string file_;
  void* handle_ = nullptr;  // Never closed: CUDA's libraries do not survive unloading.
};

// Declares a member with the name and the type of one of `library`'s functions.
// NOLINTBEGIN(bugprone-macro-parentheses): a declared name takes none.
#define OPFUSE_CUDA_FUNCTION(library, name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>((library).Find(#name))
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace opf
