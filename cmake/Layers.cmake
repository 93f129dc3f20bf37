# One target for each folder, so that a use against the layering fails to link.
function(opfuse_add_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS "${name}/*.cc")
  add_library(opfuse_${name} STATIC ${sources})
  target_include_directories(opfuse_${name} PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
  target_link_libraries(opfuse_${name} ${ARGN})
  opfuse_unite_folders(opfuse_${name})
endfunction()

opfuse_add_layer(support PUBLIC absl::strings absl::str_format absl::flat_hash_map
  absl::flat_hash_set absl::cleanup nlohmann_json::nlohmann_json Threads::Threads)
opfuse_add_layer(ir PUBLIC opfuse_support PRIVATE Eigen3::Eigen)
# Protobuf's package has taken the name ZLIB::ZLIB for the shared one.
find_library(OPFUSE_ZLIB_LIBRARY libz.a REQUIRED)
opfuse_add_layer(frontend PUBLIC opfuse_ir PRIVATE onnx_static opfuse_schema "${OPFUSE_ZLIB_LIBRARY}")
opfuse_add_layer(passes PUBLIC opfuse_frontend)

# A library that holds the text of files. See EmbedFiles.cmake for `type` and `header`.
function(opfuse_embed name type header)
  set(script "${PROJECT_SOURCE_DIR}/cmake/EmbedFiles.cmake")
  add_custom_command(OUTPUT ${name}_embedded.cc DEPENDS ${ARGN} "${script}" VERBATIM
    COMMAND "${CMAKE_COMMAND}" "-DFILES=${ARGN}" -DTYPE=${type} -DHEADER=${header}
      -DOUTPUT=${name}_embedded.cc -P "${script}")
  add_library(opfuse_${name} STATIC ${name}_embedded.cc)
  target_include_directories(opfuse_${name} PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}")
  # The linter reads the compile commands, and has nothing to find here.
  set_target_properties(opfuse_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

opfuse_embed(schema SchemaFile frontend/model/schema_files.h "${onnx_schema}")

file(GLOB kernel_headers CONFIGURE_DEPENDS kernels/*/*.cuh)
opfuse_embed(kernels KernelHeader kernels/headers.h ${kernel_headers})

include("${PROJECT_SOURCE_DIR}/cmake/Dagre.cmake")
file(GLOB page_files CONFIGURE_DEPENDS diagnostics/page/*.css diagnostics/page/*.html
  diagnostics/page/*.js)
opfuse_embed(page PageFile diagnostics/page/files.h ${page_files} "${dagre_script}")

opfuse_add_layer(codegen PUBLIC opfuse_passes)
include("${PROJECT_SOURCE_DIR}/cmake/Cudnn.cmake")
# cuDNN's headers come first, as the toolkit's folder may hold those of another release.
opfuse_add_layer(runtime
  PRIVATE cudnn_frontend opfuse_kernels ${CMAKE_DL_LIBS} PUBLIC opfuse_ir CUDA::cudart_static)
target_compile_definitions(opfuse_runtime
  PRIVATE "OPFUSE_CUDA_LIBRARY_DIR=\"${CUDAToolkit_LIBRARY_DIR}\"")
opfuse_add_layer(engine PUBLIC opfuse_codegen opfuse_runtime PRIVATE absl::crc32c)
target_compile_definitions(opfuse_engine PUBLIC "OPFUSE_VERSION=\"${PROJECT_VERSION}\"")
opfuse_add_layer(diagnostics PUBLIC opfuse_engine PRIVATE opfuse_page)

# A second shared C++ runtime crashes beside PyTorch's, so both binaries carry their own.
set(own_runtime -static-libstdc++ -static-libgcc)
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map")

file(GLOB api_sources CONFIGURE_DEPENDS api/*.cc)
add_library(opfuse SHARED ${api_sources})
opfuse_unite_folders(opfuse)
add_library(opfuse::opfuse ALIAS opfuse)
set_target_properties(opfuse PROPERTIES SOVERSION 0 LINK_DEPENDS "${exports}")
target_include_directories(opfuse PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(opfuse PRIVATE opfuse_diagnostics)
target_link_options(opfuse PRIVATE ${own_runtime} "LINKER:--version-script=${exports}"
  LINKER:--as-needed LINKER:--no-undefined)
# A conda linker does not follow a library's run path to Abseil.
target_link_options(opfuse INTERFACE "LINKER:-rpath-link,$<TARGET_FILE_DIR:absl::strings>")

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cc)
add_executable(opfuse_cli ${cli_sources})
opfuse_unite_folders(opfuse_cli)
# It spends its time in the library, and optimizing CLI11 takes a minute.
target_compile_options(opfuse_cli PRIVATE -Og)
set_target_properties(opfuse_cli PROPERTIES OUTPUT_NAME opfuse)
target_include_directories(opfuse_cli PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(opfuse_cli PRIVATE opfuse CLI11::CLI11 nlohmann_json::nlohmann_json)
target_link_options(opfuse_cli PRIVATE ${own_runtime} LINKER:--exclude-libs,ALL)

install(TARGETS opfuse opfuse_cli RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/" DESTINATION include)
