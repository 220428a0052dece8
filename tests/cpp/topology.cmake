# A program of its own, because one test must be the first to read this machine's topology.
add_executable(ferry_topology_tests support/synthetic_machine.cpp nic_filter_test.cpp topology_test.cpp)
target_include_directories(ferry_topology_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_topology_tests PRIVATE ferry_objects GTest::gmock GTest::gtest_main)
target_compile_options(ferry_topology_tests PRIVATE -O0)
gtest_discover_tests(ferry_topology_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 60)
