# Plugins of other programs. They use opfuse's public headers alone.
# They spend their time in opfuse and in their hosts.
add_compile_options(-Og)

add_library(opfuse_plugin_common STATIC common/context.cc common/settings.cc)
opfuse_unite_folders(opfuse_plugin_common)
target_include_directories(opfuse_plugin_common PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(opfuse_plugin_common
  PUBLIC opfuse CUDA::cudart_static nlohmann_json::nlohmann_json)

# Builds the sources of the current folder, and exports only what its exports.map names.
function(opfuse_add_plugin name)
  file(GLOB sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/*.cc")
  add_library(${name} MODULE ${sources})
  opfuse_unite_folders(${name})
  target_link_libraries(${name} PRIVATE opfuse_plugin_common)
  target_link_options(${name} PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed
    "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endfunction()

add_subdirectory(triton)
if(OPFUSE_ONNXRUNTIME_ROOT)
  add_subdirectory(onnxruntime)
endif()
