# Defines the target `cudnn_frontend`: the headers of cudnn-frontend and of cuDNN, and nothing to link.
include("${CMAKE_CURRENT_LIST_DIR}/Wheels.cmake")
opfuse_unpack_wheels(cudnn_prefix "${CMAKE_CURRENT_LIST_DIR}/cudnn-source.txt" "*include/*")

add_library(cudnn_frontend INTERFACE)
target_include_directories(cudnn_frontend SYSTEM INTERFACE
  "${cudnn_prefix}/include" "${cudnn_prefix}/nvidia/cudnn_jit/include")
target_compile_definitions(cudnn_frontend INTERFACE NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
  NV_CUDNN_FRONTEND_DISABLE_LOGGING CUDNN_FRONTEND_SKIP_JSON_LIB)
