# The libraries, the header, a CMake package and a pkg-config file. The prefix can be moved.

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/anywarp)

install(TARGETS anywarp_shared anywarp_static EXPORT anywarp-targets)
if(corex_launcher)
    install(FILES ${corex_launcher} TYPE LIB)
endif()
install(FILES include/anywarp.h TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
if(ANYWARP_CLI)
    install(TARGETS anywarp)
endif()

install(EXPORT anywarp-targets NAMESPACE anywarp:: DESTINATION ${package_folder})
write_basic_package_version_file(anywarp-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/anywarp-config.cmake ${PROJECT_BINARY_DIR}/anywarp-config-version.cmake
        DESTINATION ${package_folder})

# `cmake --install --prefix` comes after this, so the file finds the rest from its own place.
file(RELATIVE_PATH libdir_to_includedir ${CMAKE_INSTALL_FULL_LIBDIR}
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/anywarp.pc.in anywarp.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/anywarp.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
