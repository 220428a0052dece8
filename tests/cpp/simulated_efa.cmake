# libfabric's real efa provider, on the simulated device of tests/simulated_efa. Debian 12's libfabric and
# rdma-core are too old for that, so both come from the prefix in FERRY_TEST_LIBFABRIC.
set(FERRY_TEST_LIBFABRIC "$ENV{FERRY_TEST_LIBFABRIC}" CACHE PATH "A prefix with libfabric 2 and rdma-core's headers")
if(NOT TARGET ferry_libfabric OR FERRY_SANITIZE OR NOT EXISTS "${FERRY_TEST_LIBFABRIC}/include/infiniband/efadv.h")
  return()
endif()

set(ferry_efa ${PROJECT_SOURCE_DIR}/tests/simulated_efa)
add_library(ferry_simulated_efa MODULE ${ferry_efa}/nic.cpp ${ferry_efa}/verbs.cpp)
target_include_directories(ferry_simulated_efa SYSTEM PRIVATE ${FERRY_TEST_LIBFABRIC}/include)
target_link_libraries(ferry_simulated_efa PRIVATE Threads::Threads ferry_flags)
target_compile_options(ferry_simulated_efa PRIVATE -O1)
set_target_properties(ferry_simulated_efa PROPERTIES CXX_VISIBILITY_PRESET default)

# Variables for the environment may follow.
function(ferry_test_on_efa name model provider)
  set(run ${ferry_efa}/run $<TARGET_FILE:ferry_simulated_efa> ${model})
  add_test(NAME Rails.OnSimulatedEfa/${name} COMMAND ${run} $<TARGET_FILE:ferry_libfabric_tests> --gtest_filter=Rails.*)
  add_test(NAME Protocol.OnSimulatedEfa/${name} COMMAND ${run} $<TARGET_FILE:ferry_tests>
           --gtest_filter=Protocol.Smoke/CpuVerbs2:Protocol.LongRows/CpuVerbs2:Failures.SilentRanks*/CpuVerbs2)
  set(variables FERRY_TEST_LIBFABRIC=${FERRY_TEST_LIBFABRIC} FERRY_TEST_PROVIDER=${provider}
      FERRY_TRANSPORT=libfabric:${provider} "FERRY_NICS=rdmap80s0,rdmap81s0\\;rdmap82s0" ${ARGN})
  set_tests_properties(Rails.OnSimulatedEfa/${name} Protocol.OnSimulatedEfa/${name} PROPERTIES
    ENVIRONMENT "${variables}" SKIP_RETURN_CODE 77 TIMEOUT 300)
endfunction()
ferry_test_on_efa(P4d p4d efa)
ferry_test_on_efa(P5 p5 efa)
ferry_test_on_efa(P5en p5en efa-direct)
ferry_test_on_efa(P5enWithReceives p5en efa FI_EFA_USE_UNSOLICITED_WRITE_RECV=0)
ferry_test_on_efa(P5enPlain p5en efa-plain)
