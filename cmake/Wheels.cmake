# Downloads the wheels that the requirements file `pin` names by hash, and sets `folder` to where their
# files that match the further arguments are. They are kept in the cache that Onnx.cmake names.
include_guard()

function(opfuse_unpack_wheels folder pin)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${pin}")
  file(READ "${pin}" pin_text)
  string(SHA256 key "${pin_text} ${ARGN}")
  string(SUBSTRING "${key}" 0 12 key)
  cmake_path(GET pin STEM name)
  set(prefix "${OPFUSE_DEPENDENCY_CACHE}/${name}-${key}")
  set(${folder} "${prefix}" PARENT_SCOPE)

  file(LOCK "${prefix}.lock" GUARD FUNCTION)
  if(EXISTS "${prefix}")
    return()
  endif()
  set(work "${prefix}.work")
  file(REMOVE_RECURSE "${work}")
  # Nothing in them is run, so every host takes the same wheels, which the hashes are of.
  execute_process(COMMAND "${Python3_EXECUTABLE}" -m pip download --no-deps --only-binary :all:
    --python-version 3.12 --platform manylinux_2_27_x86_64 -r "${pin}" -d "${work}"
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB wheels "${work}/*.whl")
  foreach(wheel IN LISTS wheels)
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${work}/files" PATTERNS ${ARGN})
  endforeach()
  file(RENAME "${work}/files" "${prefix}")
  file(REMOVE_RECURSE "${work}")
endfunction()
