# Installs what find_package(opfuse) and pkg-config read. Both find the rest from where they are.
include(CMakePackageConfigHelpers)

configure_package_config_file(cmake/opfuseConfig.cmake.in opfuseConfig.cmake
  INSTALL_DESTINATION lib/cmake/opfuse NO_SET_AND_CHECK_MACRO)
# Later releases keep the API.
write_basic_package_version_file(opfuseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/opfuse.pc.in opfuse.pc @ONLY)

install(FILES "${PROJECT_BINARY_DIR}/opfuseConfig.cmake"
  "${PROJECT_BINARY_DIR}/opfuseConfigVersion.cmake" DESTINATION lib/cmake/opfuse)
install(FILES "${PROJECT_BINARY_DIR}/opfuse.pc" DESTINATION lib/pkgconfig)
