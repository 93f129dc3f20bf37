# The plugin execution provider. It uses opfuse's public headers alone.
file(GLOB sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/*.cc")
add_library(opfuse_onnxruntime MODULE ${sources})
opfuse_unite_folders(opfuse_onnxruntime)
target_include_directories(opfuse_onnxruntime SYSTEM PRIVATE
  "${OPFUSE_ONNXRUNTIME_ROOT}/include/onnxruntime")
target_compile_definitions(opfuse_onnxruntime PRIVATE ORT_API_MANUAL_INIT)
# It spends its time in the two libraries.
target_compile_options(opfuse_onnxruntime PRIVATE -Og)
target_link_libraries(opfuse_onnxruntime PRIVATE opfuse onnx_static)
target_link_options(opfuse_onnxruntime PRIVATE -static-libstdc++ -static-libgcc
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map"
  LINKER:--as-needed LINKER:--no-undefined)
install(TARGETS opfuse_onnxruntime LIBRARY DESTINATION lib)
