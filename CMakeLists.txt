cmake_minimum_required(VERSION 3.26)
project(opfuse VERSION 0.1.0 LANGUAGES CXX)

option(OPFUSE_BUILD_TESTS "Build the tests" ON)
set(OPFUSE_ONNXRUNTIME_ROOT "" CACHE PATH "Where ONNX Runtime's headers are, to build its provider")
set(OPFUSE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
# The build tree is laid out like an installation, so one run path serves both. To rewrite it when
# installing, CMake would pad it with empty entries, which search the current folder.
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(OPFUSE_SANITIZE)
  add_compile_options(-fsanitize=${OPFUSE_SANITIZE} -fno-sanitize-recover=all)
  # With GCC, Abseil's tables do not compile under the null checks. They must also keep the layout
  # that its library was built with.
  add_compile_options(-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute
    -DNDEBUG_SANITIZER)
  add_link_options(-fsanitize=${OPFUSE_SANITIZE})
endif()

find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(CUDAToolkit 13 REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(Threads REQUIRED)
include(cmake/Onnx.cmake)

# The sources of one folder are compiled, and linted, as one unit, because parsing headers takes most
# of the time. So a file's private names must be unique in its folder.
function(opfuse_unite_folders target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP "${group}")
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

add_subdirectory(src)
include(cmake/Package.cmake)
if(OPFUSE_ONNXRUNTIME_ROOT)
  add_subdirectory(integrations/onnxruntime)
endif()
if(OPFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
