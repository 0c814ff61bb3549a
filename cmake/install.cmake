# What find_package(moesaic) finds.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/moesaic)
configure_file(cmake/moesaic-config.cmake.in package/moesaic-config.cmake @ONLY)
write_basic_package_version_file(package/moesaic-config-version.cmake COMPATIBILITY SameMinorVersion)

install(TARGETS moesaic EXPORT moesaic-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moesaic TYPE INCLUDE)
install(EXPORT moesaic-targets NAMESPACE moesaic:: DESTINATION ${package_dir})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
