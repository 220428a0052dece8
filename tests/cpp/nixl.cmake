# The NIXL plugin's tests. Those that need NIXL itself skip without it, unless FERRY_TEST_REQUIRE names it.
if(NOT TARGET ferry_nixl)
  return()
endif()

include(support/rail_cases.cmake)
add_executable(ferry_nixl_tests nixl_test.cpp)
target_link_libraries(ferry_nixl_tests PRIVATE ferry_objects ferry_rail_cases ferry_nixl_parts)
target_compile_options(ferry_nixl_tests PRIVATE -O0)
gtest_discover_tests(ferry_nixl_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

if(FERRY_WITH_CUDA)
  target_sources(ferry_test_cases PRIVATE nixl_gpu_test.cpp)
endif()

function(ferry_test_on_nixl_libfabric name target filter)
  add_test(NAME ${name}.OnNixlWithLibfabric
           COMMAND ${PROJECT_SOURCE_DIR}/tests/nixl_libfabric --on-cable $<TARGET_FILE:${target}> --gtest_filter=${filter})
  set_tests_properties(${name}.OnNixlWithLibfabric PROPERTIES
    ENVIRONMENT FERRY_TEST_PROVIDER=nixl:LIBFABRIC SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()
ferry_test_on_nixl_libfabric(Rails ferry_nixl_tests "Rails.*:Nixl.ListensOnlyOn*:NixlLibfabricVersion.*")
ferry_test_on_nixl_libfabric(Protocol ferry_tests "Protocol.Batches*/CpuNixl2:Failures.SilentRanks*/CpuNixl2")
