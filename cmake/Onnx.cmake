# Defines the target `onnx_static`: ONNX and Protobuf as static libraries in a private namespace.
# Shared copies crash in a process that also holds onnx, ONNX Runtime or PyTorch. The build takes
# minutes, so it is kept in a cache outside the checkout. `onnx_schema` is the path of its .proto file.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_library(OPFUSE_PROTOBUF_ARCHIVE libprotobuf.a REQUIRED)
find_library(OPFUSE_UTF8_LIBRARY libutf8_validity.a REQUIRED)

if(DEFINED ENV{XDG_CACHE_HOME})
  set(cache_home "$ENV{XDG_CACHE_HOME}")
else()
  set(cache_home "$ENV{HOME}/.cache")
endif()
set(OPFUSE_DEPENDENCY_CACHE "${cache_home}/opfuse-dev" CACHE PATH "Where the ONNX build is kept")

set(onnx_pin "${CMAKE_CURRENT_LIST_DIR}/onnx-source.txt")
file(READ "${onnx_pin}" onnx_pin_text)
string(SHA256 onnx_key
  "${onnx_pin_text} ${CMAKE_CXX_COMPILER_VERSION} ${Protobuf_VERSION} ${absl_VERSION}")
string(SUBSTRING "${onnx_key}" 0 12 onnx_key)
set(onnx_prefix "${OPFUSE_DEPENDENCY_CACHE}/onnx-${onnx_key}")

set(onnx_source "${onnx_prefix}.source")
set(onnx_schema "${onnx_source}/onnx/onnx-ml.proto")
set(work "${onnx_prefix}.work")
set(quiet OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)

file(LOCK "${onnx_prefix}.lock" GUARD FILE)
if(NOT EXISTS "${onnx_source}")
  file(REMOVE_RECURSE "${work}")
  execute_process(COMMAND "${Python3_EXECUTABLE}" -m pip download --no-deps --no-binary onnx
    -r "${onnx_pin}" -d "${work}" ${quiet})
  file(GLOB archive "${work}/*.tar.gz")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}/source")
  file(GLOB source "${work}/source/*")
  file(RENAME "${source}" "${onnx_source}")
  file(REMOVE_RECURSE "${work}")
endif()
if(NOT EXISTS "${onnx_prefix}")
  message(STATUS "Building ONNX into ${onnx_prefix}; this happens once and takes a few minutes")
  file(REMOVE_RECURSE "${work}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${onnx_source}" -B "${work}/build"
    -G "${CMAKE_GENERATOR}" "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
    "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}" "-DPython3_EXECUTABLE=${Python3_EXECUTABLE}"
    "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -DNDEBUG -D__ONNX_NO_DOC_STRINGS" -DCMAKE_INSTALL_LIBDIR=lib
    -DONNX_NAMESPACE=opfuse_onnx -DONNX_USE_LITE_PROTO=ON ${quiet})
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${work}/build" --parallel ${cores} ${quiet})
  execute_process(COMMAND "${CMAKE_COMMAND}" --install "${work}/build" --prefix "${work}/prefix"
    ${quiet})
  file(RENAME "${work}/prefix" "${onnx_prefix}")
  file(REMOVE_RECURSE "${work}")
endif()

# Static Protobuf needs the Abseil libraries that the shared one lists.
get_target_property(protobuf_needs protobuf::libprotobuf INTERFACE_LINK_LIBRARIES)
list(FILTER protobuf_needs INCLUDE REGEX "^absl::")

add_library(onnx_static INTERFACE)
target_include_directories(onnx_static SYSTEM INTERFACE "${onnx_prefix}/include")
target_compile_definitions(onnx_static INTERFACE
  ONNX_NAMESPACE=opfuse_onnx ONNX_ML=1 ONNX_USE_LITE_PROTO=1)
target_link_libraries(onnx_static INTERFACE "${onnx_prefix}/lib/libonnx.a"
  "${OPFUSE_PROTOBUF_ARCHIVE}" "${OPFUSE_UTF8_LIBRARY}" ${protobuf_needs})
