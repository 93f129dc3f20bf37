# Copies into PREFIX/lib the shared libraries that the installation at PREFIX needs and whose names
# match CARRY, leaves that folder as the only run path, and strips every binary.
cmake_minimum_required(VERSION 3.26)

file(GLOB programs "${PREFIX}/bin/*" "${PREFIX}/tests/*")
file(GLOB libraries "${PREFIX}/lib/*.so*")
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} LIBRARIES ${libraries}
  PRE_INCLUDE_REGEXES "${CARRY}" PRE_EXCLUDE_REGEXES "." RESOLVED_DEPENDENCIES_VAR needed)
file(COPY ${needed} DESTINATION "${PREFIX}/lib" FOLLOW_SYMLINK_CHAIN)

foreach(binary IN LISTS programs libraries)
  file(RPATH_SET FILE "${binary}" NEW_RPATH "$ORIGIN/../lib")
endforeach()
file(GLOB backends "${PREFIX}/backends/*/*.so")
foreach(binary IN LISTS backends)
  file(RPATH_SET FILE "${binary}" NEW_RPATH "$ORIGIN/../../lib")
endforeach()
file(GLOB libraries "${PREFIX}/lib/*.so*")
execute_process(COMMAND "${CMAKE_STRIP}" ${programs} ${libraries} ${backends}
  COMMAND_ERROR_IS_FATAL ANY)
