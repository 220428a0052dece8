# The shared library, and the package that `find_package(Ferry)` finds.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

add_library(ferry SHARED)
add_library(Ferry::ferry ALIAS ferry)
target_link_libraries(ferry PRIVATE ferry_objects)
target_compile_features(ferry PUBLIC cxx_std_20)
target_include_directories(ferry PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(ferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0.${PROJECT_VERSION_MINOR})

set(ferry_package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Ferry)
install(TARGETS ferry EXPORT FerryTargets)
install(DIRECTORY include/ferry DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT FerryTargets NAMESPACE Ferry:: FILE FerryConfig.cmake DESTINATION ${ferry_package_dir})
write_basic_package_version_file(FerryConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/FerryConfigVersion.cmake DESTINATION ${ferry_package_dir})
