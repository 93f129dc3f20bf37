# Sets `dagre_script` to dagre.js, which lays out the graphs of a report's page. It is the edition that
# Netron maintains, taken from Netron's wheel.
include("${CMAKE_CURRENT_LIST_DIR}/Wheels.cmake")
opfuse_unpack_wheels(dagre_prefix "${CMAKE_CURRENT_LIST_DIR}/dagre-source.txt" netron/dagre.js)
set(dagre_script "${dagre_prefix}/netron/dagre.js")
