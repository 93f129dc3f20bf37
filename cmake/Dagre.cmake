# Sets `dagre_script` to dagre.js, which lays out the graphs of a report's page. It is the edition that
# Netron maintains, taken from Netron's wheel and kept in the cache that Onnx.cmake names.
set(dagre_pin "${CMAKE_CURRENT_LIST_DIR}/dagre-source.txt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${dagre_pin}")
file(SHA256 "${dagre_pin}" dagre_key)
string(SUBSTRING "${dagre_key}" 0 12 dagre_key)
set(dagre_prefix "${OPFUSE_DEPENDENCY_CACHE}/dagre-${dagre_key}")
set(dagre_script "${dagre_prefix}/dagre.js")

file(LOCK "${dagre_prefix}.lock" GUARD FILE)
if(NOT EXISTS "${dagre_prefix}")
  set(work "${dagre_prefix}.work")
  file(REMOVE_RECURSE "${work}")
  execute_process(COMMAND "${Python3_EXECUTABLE}" -m pip download --no-deps --only-binary netron
    -r "${dagre_pin}" -d "${work}" OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB wheel "${work}/*.whl")
  file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${work}" PATTERNS netron/dagre.js)
  file(RENAME "${work}/netron" "${dagre_prefix}")
  file(REMOVE_RECURSE "${work}")
endif()
