find_package(GTest REQUIRED)
include(GoogleTest)

# Optimising the matchers takes far longer than running them.
file(GLOB ferry_test_sources *_test.cpp)
set_source_files_properties(${ferry_test_sources} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(ferry_tests
  support/harness.cpp
  support/reference.cpp
  support/reference_formats.cpp
  support/scenario.cpp
  support/shuffled_network.cpp
  support/simulated_device.cpp
  support/trip.cpp
  argument_test.cpp
  channel_test.cpp
  cluster_test.cpp
  failure_test.cpp
  jit_test.cpp
  layout_test.cpp
  network_failure_test.cpp
  nodes_test.cpp
  platform_test.cpp
  protocol_test.cpp
  quick_test.cpp
  sum_test.cpp)
target_include_directories(ferry_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_tests PRIVATE ferry_objects GTest::gmock GTest::gtest_main)
gtest_discover_tests(ferry_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

add_executable(ferry_proxy_benchmark proxy_benchmark.cpp)
target_link_libraries(ferry_proxy_benchmark PRIVATE ferry_objects)

include(topology.cmake)
include(libfabric.cmake)
