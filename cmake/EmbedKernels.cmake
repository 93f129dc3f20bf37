# Writes OUTPUT, a source file that defines KernelHeaders() from the .cuh files in FOLDER.
file(GLOB headers "${FOLDER}/*.cuh")
set(entries "")
foreach(header IN LISTS headers)
  cmake_path(GET header FILENAME name)
  file(READ "${header}" text)
  string(APPEND entries "{\"${name}\", R\"cuh(${text})cuh\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"kernels/headers.h\"
namespace opf {
std::span<const KernelHeader> KernelHeaders() {
  static constexpr KernelHeader kHeaders[] = {\n${entries}};
  return kHeaders;
}
}
")
