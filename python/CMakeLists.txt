# The wheel: an installation of opfuse inside the Python package, and the extension on top of it.
cmake_minimum_required(VERSION 3.26)
project(opfuse_python LANGUAGES CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT opfuse_ROOT)
  # This builds in the checkout's build folder, so whatever is there already is not built again.
  set(opfuse_ROOT "${PROJECT_BINARY_DIR}/opfuse")
  file(REMOVE_RECURSE "${opfuse_ROOT}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env --unset=PYTHONPATH
    "${PROJECT_SOURCE_DIR}/../dev" install "${opfuse_ROOT}" COMMAND_ERROR_IS_FATAL ANY)
endif()

find_package(opfuse CONFIG REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_program(PATCHELF patchelf REQUIRED)

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
  src/core.cc src/library_call.cc src/take_gil.cc)
set_source_files_properties(src/take_gil.cc PROPERTIES COMPILE_OPTIONS -fno-exceptions)
set_target_properties(_core PROPERTIES CXX_STANDARD 20 CXX_SCAN_FOR_MODULES OFF)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE opfuse::opfuse)
# A second shared C++ runtime crashes beside PyTorch's.
target_link_options(_core PRIVATE -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/exports.map")

install(TARGETS _core LIBRARY DESTINATION opfuse)
# A wheel has no links, so libopfuse.so would be a second copy.
install(DIRECTORY "${opfuse_ROOT}/" DESTINATION opfuse USE_SOURCE_PERMISSIONS
  PATTERN libopfuse.so EXCLUDE PATTERN pkgconfig EXCLUDE)

# It replaces the whole run path, to which a conda compiler adds its own folder.
function(set_installed_run_path binary path)
  install(CODE "execute_process(COMMAND \"${PATCHELF}\" --set-rpath [[${path}]]
    \"\${CMAKE_INSTALL_PREFIX}/opfuse/${binary}\" COMMAND_ERROR_IS_FATAL ANY)")
endfunction()
set_installed_run_path($<TARGET_FILE_NAME:_core> $ORIGIN/lib)
# NVIDIA's wheels put their libraries in these folders.
set_installed_run_path(lib/libopfuse.so.0
  $ORIGIN:$ORIGIN/../../nvidia/cu13/lib:$ORIGIN/../../nvidia/cudnn/lib)
