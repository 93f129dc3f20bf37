# The plugin execution provider.
opfuse_add_plugin(opfuse_onnxruntime)
target_include_directories(opfuse_onnxruntime SYSTEM PRIVATE
  "${OPFUSE_ONNXRUNTIME_ROOT}/include/onnxruntime")
target_compile_definitions(opfuse_onnxruntime PRIVATE ORT_API_MANUAL_INIT)
target_link_libraries(opfuse_onnxruntime PRIVATE onnx_static)
target_link_options(opfuse_onnxruntime PRIVATE LINKER:--no-undefined)
install(TARGETS opfuse_onnxruntime LIBRARY DESTINATION lib)
