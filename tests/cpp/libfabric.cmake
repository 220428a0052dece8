# The plugin's tests. They stand apart because they need libfabric, which the core must work without.
if(NOT TARGET ferry_libfabric)
  return()
endif()

include(support/rail_cases.cmake)
add_executable(ferry_libfabric_tests
  fabric_address_test.cpp
  fabric_nic_selection_test.cpp
  plugin_test.cpp)
target_include_directories(ferry_libfabric_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_libfabric_tests PRIVATE
  ferry_objects ferry_rail_cases ferry_libfabric_parts GTest::gmock)
target_compile_options(ferry_libfabric_tests PRIVATE -O0)
# What these use makes no call into libfabric. Left out, it is loaded by the plugin, as in an application.
target_link_options(ferry_libfabric_tests PRIVATE LINKER:--as-needed)
gtest_discover_tests(ferry_libfabric_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

# This one links libfabric itself.
add_executable(ferry_fabric_endpoint_tests fabric_endpoint_test.cpp)
target_link_libraries(ferry_fabric_endpoint_tests PRIVATE
  ferry_objects ferry_libfabric_parts GTest::gmock GTest::gtest_main)
target_compile_options(ferry_fabric_endpoint_tests PRIVATE -O0)
add_test(NAME FabricEndpoint.OnLibfabric2
         COMMAND ${PROJECT_SOURCE_DIR}/tests/nixl_libfabric --on-cable $<TARGET_FILE:ferry_fabric_endpoint_tests>)
set_tests_properties(FabricEndpoint.OnLibfabric2 PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 60)
