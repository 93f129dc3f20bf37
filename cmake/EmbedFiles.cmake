# Writes OUTPUT, a source file that defines the function ${TYPE}s() of HEADER. That gives a TYPE, with
# a name and a text, for each of FILES.
set(entries "")
foreach(file IN LISTS FILES)
  cmake_path(GET file FILENAME name)
  if(file MATCHES "/kernels/([^/]+/[^/]+)$")
    set(name "${CMAKE_MATCH_1}")
  endif()
  file(READ "${file}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"${HEADER}\"
namespace opf {
std::span<const ${TYPE}> ${TYPE}s() {
  static constexpr ${TYPE} kFiles[] = {\n${entries}};
  return kFiles;
}
}
")
