find_package(GTest CONFIG REQUIRED)

# The tests spend their time in the library, so optimizing them would only slow the build.
add_compile_options(-O0)

add_library(opfuse_test_support STATIC
  support/kernel_cases.cc support/oracle.cc support/random_graph.cc)
target_include_directories(opfuse_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(opfuse_test_support PUBLIC opfuse_compiler absl::str_format GTest::gmock_main)
target_precompile_headers(opfuse_test_support PRIVATE <filesystem> <list> <map> <random> <variant>
  <absl/container/flat_hash_map.h> <absl/strings/str_format.h> <absl/strings/str_join.h>
  <absl/strings/substitute.h> <gmock/gmock.h>)

function(opfuse_add_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE opfuse_test_support)
  target_precompile_headers(${name} REUSE_FROM opfuse_test_support)
  # The precompiled header was built as library code.
  target_compile_options(${name} PRIVATE -fPIC)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "OPFUSE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
endfunction()

# These need no GPU, but they do need the source tree and the compiler.
opfuse_add_tests(opfuse_host_tests
  codegen/kernels_test.cc support/host_machine.cc)
set_source_files_properties(support/host_machine.cc PROPERTIES COMPILE_DEFINITIONS
  "OPFUSE_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\";OPFUSE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")

# These need neither, so they can be carried to a machine with a GPU.
opfuse_add_tests(opfuse_gpu_tests codegen/gpu_kernels_test.cc)
install(TARGETS opfuse_gpu_tests RUNTIME DESTINATION tests COMPONENT tests EXCLUDE_FROM_ALL)
