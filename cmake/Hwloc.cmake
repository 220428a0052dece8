# Adds the choice of NICs and CPUs to ferry_objects, with hwloc to find the topology where it can.
set(FERRY_HWLOC AUTO CACHE STRING "Find the topology with hwloc: ON, OFF, or AUTO for when its header is found")

set(ferry_platform ${PROJECT_SOURCE_DIR}/src/platform)
target_sources(ferry_objects PRIVATE
  ${ferry_platform}/affinity.cpp
  ${ferry_platform}/nic_choice.cpp
  ${ferry_platform}/pci_address.cpp
  ${ferry_platform}/topology.cpp)

# Only the header is needed: the library is loaded at run time, so that Ferry also runs without it.
set(FERRY_WITH_HWLOC OFF)
set(ferry_reason "FERRY_HWLOC is OFF")
if(FERRY_HWLOC)
  set(ferry_reason "no hwloc.h of version 2.1 or a later 2.x was found (Debian: libhwloc-dev)")
  find_path(FERRY_HWLOC_INCLUDE_DIR hwloc.h)
  if(FERRY_HWLOC_INCLUDE_DIR)
    file(STRINGS ${FERRY_HWLOC_INCLUDE_DIR}/hwloc.h ferry_hwloc_api REGEX "^#define HWLOC_API_VERSION ")
    if(ferry_hwloc_api MATCHES "0x0002([0-9a-f][0-9a-f])" AND NOT CMAKE_MATCH_1 STREQUAL "00")
      set(FERRY_WITH_HWLOC ON)
    endif()
  endif()
endif()

if(FERRY_WITH_HWLOC)
  target_sources(ferry_objects PRIVATE ${ferry_platform}/hwloc_library.cpp ${ferry_platform}/hwloc_reader.cpp)
  target_include_directories(ferry_objects SYSTEM PRIVATE ${FERRY_HWLOC_INCLUDE_DIR})
  target_compile_definitions(ferry_objects PUBLIC FERRY_WITH_HWLOC)
  target_link_libraries(ferry_objects PUBLIC ${CMAKE_DL_LIBS})
elseif(NOT FERRY_HWLOC OR FERRY_HWLOC STREQUAL "AUTO")
  message(STATUS "Ferry: all NICs will count as equally near, because ${ferry_reason}")
else()
  message(FATAL_ERROR "Ferry: FERRY_HWLOC is ${FERRY_HWLOC}, but ${ferry_reason}")
endif()
