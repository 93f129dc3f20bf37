find_package(GTest CONFIG REQUIRED)

# The tests spend their time in the library, so optimizing them would only slow the build.
add_compile_options(-O0)

add_library(opfuse_onnx_text STATIC harness/onnx_text.cc)
target_include_directories(opfuse_onnx_text PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(opfuse_onnx_text PRIVATE onnx_static)

add_library(opfuse_test_harness STATIC
  harness/attention_cases.cc harness/concat_cases.cc harness/conv_cases.cc harness/kernel_cases.cc
  harness/image_cases.cc
  harness/matvec_cases.cc harness/operand_cases.cc harness/oracle.cc harness/quantized_cases.cc
  harness/random_graph.cc harness/split_accuracy.cc)
target_include_directories(opfuse_test_harness PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(opfuse_test_harness PUBLIC opfuse_diagnostics GTest::gmock_main)
opfuse_unite_folders(opfuse_test_harness)

function(opfuse_add_tests name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE opfuse_test_harness opfuse_onnx_text)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "OPFUSE_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/cache")
endfunction()

# These need no GPU, but they do need the source tree and the compiler.
file(GLOB_RECURSE host_tests CONFIGURE_DEPENDS
  support/*.cc ir/*.cc passes/*.cc codegen/*.cc runtime/*.cc engine/*.cc diagnostics/*.cc)
list(FILTER host_tests EXCLUDE REGEX "/gpu_[^/]*$")
opfuse_add_tests(opfuse_host_tests ${host_tests} harness/host_machine.cc)
target_compile_definitions(opfuse_host_tests PRIVATE
  "OPFUSE_HOST_COMPILER=\"${CMAKE_CXX_COMPILER}\"" "OPFUSE_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")

# These need neither, so they can be carried to a machine with a GPU.
file(GLOB api_tests CONFIGURE_DEPENDS api/*.cc)
opfuse_add_tests(opfuse_gpu_tests ${api_tests} codegen/gpu_kernels_test.cc runtime/gpu_cudnn_test.cc)
target_link_libraries(opfuse_gpu_tests PRIVATE opfuse::opfuse)

add_executable(opfuse_serve_bench "${PROJECT_SOURCE_DIR}/bench/serve.cc")
target_compile_options(opfuse_serve_bench PRIVATE -O2)
target_link_libraries(opfuse_serve_bench PRIVATE opfuse::opfuse CUDA::cudart_static ${CMAKE_DL_LIBS})

install(TARGETS opfuse_gpu_tests opfuse_serve_bench opfuse
  RUNTIME DESTINATION tests COMPONENT tests EXCLUDE_FROM_ALL
  LIBRARY DESTINATION lib COMPONENT tests EXCLUDE_FROM_ALL)

add_executable(run_model "${PROJECT_SOURCE_DIR}/examples/cpp/run_model.cc")
set_target_properties(run_model PROPERTIES CXX_STANDARD 17)
target_link_libraries(run_model PRIVATE opfuse::opfuse)
add_test(NAME example_runs
  COMMAND run_model "${CMAKE_CURRENT_SOURCE_DIR}/data/traps/gemm_relu_div_beta/model.onnx")
set_tests_properties(example_runs PROPERTIES PASS_REGULAR_EXPRESSION "\"dtype\": ?\"f32\"")

add_test(NAME header_is_c COMMAND "${CMAKE_CXX_COMPILER}" -x c -std=c99 -pedantic -Wall -Werror
  -fsyntax-only "${PROJECT_SOURCE_DIR}/include/opfuse/opfuse.h")

add_test(NAME library_exports_only_its_api
  COMMAND "${CMAKE_NM}" --dynamic --defined-only --format=just-symbols $<TARGET_FILE:opfuse>)
set_tests_properties(library_exports_only_its_api PROPERTIES
  PASS_REGULAR_EXPRESSION "^(opfuse_[a-z_]+\n)+$")
