# The libfabric plugin. Only it links libfabric, so Ferry runs on one node where that is not installed.
ferry_plugin_option(libfabric)

# AWS's installer puts the only build that knows CUDA and the newest NICs in /opt/amazon/efa.
find_path(LIBFABRIC_INCLUDE_DIR rdma/fabric.h HINTS /opt/amazon/efa/include)
find_library(LIBFABRIC_LIBRARY fabric HINTS /opt/amazon/efa/lib64 /opt/amazon/efa/lib)
if(NOT LIBFABRIC_INCLUDE_DIR OR NOT LIBFABRIC_LIBRARY)
  ferry_plugin_missing(libfabric "libfabric was not found; install libfabric-dev, or add its prefix to CMAKE_PREFIX_PATH")
endif()
file(READ ${LIBFABRIC_INCLUDE_DIR}/rdma/fabric.h header)
string(REGEX MATCH "define FI_MAJOR_VERSION +([0-9]+).*define FI_MINOR_VERSION +([0-9]+)" matched "${header}")
set(version ${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
if(version VERSION_LESS 1.17)
  ferry_plugin_missing(libfabric
    "the libfabric in ${LIBFABRIC_INCLUDE_DIR} is ${version}; add the prefix of 1.17 or later to CMAKE_PREFIX_PATH")
endif()

# Apart from the module, so that tests can reach what it hides.
add_library(ferry_libfabric_parts STATIC
  address.cpp
  endpoint.cpp
  nic_selection.cpp
  shm_peers.cpp)
target_include_directories(ferry_libfabric_parts PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_include_directories(ferry_libfabric_parts SYSTEM PUBLIC ${LIBFABRIC_INCLUDE_DIR})
target_link_libraries(ferry_libfabric_parts PUBLIC ${LIBFABRIC_LIBRARY} Threads::Threads ferry_flags)

ferry_add_plugin(libfabric ${LIBFABRIC_LIBRARY} plugin.cpp)
target_link_libraries(ferry_libfabric PRIVATE ferry_libfabric_parts)
