find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB ferry_fault_tests CONFIGURE_DEPENDS faults/*.cpp)
add_library(ferry_test_cases OBJECT
  ${ferry_fault_tests}
  argument_test.cpp
  agreement_test.cpp
  balance_test.cpp
  channel_test.cpp
  cluster_test.cpp
  combine_inputs_test.cpp
  cpu_scatter_test.cpp
  failure_test.cpp
  growth_test.cpp
  jit_test.cpp
  layout_test.cpp
  link_probe_test.cpp
  network_failure_test.cpp
  nodes_test.cpp
  nvlink_test.cpp
  bootstrap_test.cpp
  overlap_test.cpp
  protocol_test.cpp
  low_latency_test.cpp
  sum_test.cpp
  tagged_test.cpp
  transport_selection_test.cpp
  transport_trial_test.cpp)
if(FERRY_WITH_CUDA)
  target_sources(ferry_test_cases PRIVATE gpu_flush_test.cpp)
endif()
target_include_directories(ferry_test_cases PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_test_cases PUBLIC ferry_objects GTest::gmock)
# Optimising the matchers takes far longer than running them.
target_compile_options(ferry_test_cases PRIVATE -O0)

add_library(ferry_test_support OBJECT
  support/coroutine.cpp
  support/harness.cpp
  support/reference.cpp
  support/reference_formats.cpp
  support/scenario.cpp
  support/shuffled_network.cpp
  support/simulated_device.cpp
  support/round_trip.cpp)
target_include_directories(ferry_test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_test_support PUBLIC ferry_objects GTest::gmock)
target_compile_options(ferry_test_support PRIVATE -O1)
# A fortified library would take a jump to another lane's stack for an error.
set_source_files_properties(support/coroutine.cpp PROPERTIES
  COMPILE_OPTIONS -U_FORTIFY_SOURCE SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(ferry_tests)
target_compile_options(ferry_tests PRIVATE -O1)
target_link_libraries(ferry_tests PRIVATE ferry_test_cases ferry_test_support ferry_objects GTest::gtest_main)
gtest_discover_tests(ferry_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)

add_executable(ferry_proxy_benchmark proxy_benchmark.cpp)
target_link_libraries(ferry_proxy_benchmark PRIVATE ferry_objects)

# The module must import whichever GPUs it was built for, and with none present.
if(FERRY_PYTHON AND FERRY_WITH_CUDA)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  add_test(NAME Package.ImportsWithTheseArchitecturesAlone
           COMMAND Python::Interpreter -c "import _native, sys; sys.exit(not _native.built_with_cuda())"
           WORKING_DIRECTORY $<TARGET_FILE_DIR:_native>)
endif()

file(GLOB ferry_test_parts CONFIGURE_DEPENDS *.cmake)
foreach(part IN LISTS ferry_test_parts)
  include(${part})
endforeach()
ferry_unite_by_folder(ferry_test_cases)
