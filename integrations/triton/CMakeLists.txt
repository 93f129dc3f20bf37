# The backend of Triton Inference Server. The server that loads it defines the functions that it calls.
opfuse_add_plugin(opfuse_triton)
set_target_properties(opfuse_triton PROPERTIES OUTPUT_NAME triton_opfuse
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/backends/opfuse" INSTALL_RPATH "$ORIGIN/../../lib")
install(TARGETS opfuse_triton LIBRARY DESTINATION backends/opfuse)
