find_package(GTest REQUIRED)
include(GoogleTest)

add_executable(ferry_tests
  support/harness.cpp
  support/reference.cpp
  support/scenario.cpp
  support/simulated_device.cpp
  argument_test.cpp
  failure_test.cpp
  layout_test.cpp
  platform_test.cpp
  protocol_test.cpp
  sum_test.cpp)
target_include_directories(ferry_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_tests PRIVATE ferry_objects GTest::gmock GTest::gtest_main)
gtest_discover_tests(ferry_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
include(Topology.cmake)
include(libfabric.cmake)
