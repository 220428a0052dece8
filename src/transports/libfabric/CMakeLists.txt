# The libfabric plugin. Only it links libfabric, so Ferry runs on one node where that is not installed.
set(FERRY_LIBFABRIC AUTO CACHE STRING "Build the libfabric plugin: ON, OFF, or AUTO for when it is found")

if(NOT FERRY_LIBFABRIC)
  message(STATUS "Ferry: this build has no libfabric plugin, because FERRY_LIBFABRIC is OFF")
  return()
endif()

# AWS's installer puts the only build that knows CUDA and the newest NICs in /opt/amazon/efa.
find_path(LIBFABRIC_INCLUDE_DIR rdma/fabric.h HINTS /opt/amazon/efa/include)
find_library(LIBFABRIC_LIBRARY fabric HINTS /opt/amazon/efa/lib64 /opt/amazon/efa/lib)
if(NOT LIBFABRIC_INCLUDE_DIR OR NOT LIBFABRIC_LIBRARY)
  set(ferry_reason "libfabric was not found; install libfabric-dev, or add its prefix to CMAKE_PREFIX_PATH")
  if(NOT FERRY_LIBFABRIC STREQUAL "AUTO")
    message(FATAL_ERROR "Ferry: FERRY_LIBFABRIC is ${FERRY_LIBFABRIC}, but ${ferry_reason}")
  endif()
  message(WARNING "Ferry: this build has no libfabric plugin, because ${ferry_reason}")
  return()
endif()
message(STATUS "Ferry: libfabric plugin, with ${LIBFABRIC_LIBRARY}")

# Apart from the module, so that tests can reach what it hides.
add_library(ferry_libfabric_parts STATIC
  address.cpp
  descriptor_budget.cpp
  discovery.cpp
  endpoint.cpp
  interfaces.cpp
  offers.cpp
  rail.cpp
  shm_neighbours.cpp)
target_include_directories(ferry_libfabric_parts PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(ferry_libfabric_parts SYSTEM PUBLIC ${LIBFABRIC_INCLUDE_DIR})
target_link_libraries(ferry_libfabric_parts PUBLIC ${LIBFABRIC_LIBRARY} Threads::Threads ferry_flags)

add_library(ferry_libfabric MODULE plugin.cpp)
target_link_libraries(ferry_libfabric PRIVATE ferry_libfabric_parts)
set_target_properties(ferry_libfabric PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} INSTALL_RPATH_USE_LINK_PATH ON)

# The loader looks beside the binary that holds it, so whatever links the loader gets the plugin too.
# Ninja would drop a dependency of the object library itself, but not one that it hands on.
add_library(ferry_needs_libfabric INTERFACE)
add_dependencies(ferry_needs_libfabric ferry_libfabric)
target_link_libraries(ferry_objects INTERFACE ferry_needs_libfabric)
foreach(folder IN ITEMS tests/cpp python/native)
  add_custom_command(TARGET ferry_libfabric POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E make_directory ${PROJECT_BINARY_DIR}/${folder}
    COMMAND ${CMAKE_COMMAND} -E create_symlink ../../$<TARGET_FILE_NAME:ferry_libfabric>
            ${PROJECT_BINARY_DIR}/${folder}/$<TARGET_FILE_NAME:ferry_libfabric>)
endforeach()

if(SKBUILD)
  install(TARGETS ferry_libfabric LIBRARY DESTINATION ferry_ep COMPONENT python)
else()
  include(GNUInstallDirs)
  install(TARGETS ferry_libfabric LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
