# The channel logic runs on a simulated GPU-initiated transport, and the plugins' choices on a made-up host, so any build tests them.
target_sources(ferry_test_cases PRIVATE
  gpu_transport_test.cpp
  gpu_transport_plugin_test.cpp
  ${PROJECT_SOURCE_DIR}/src/net/plugins/nvshmem/preferences.cpp)
target_sources(ferry_test_support PRIVATE support/simulated_gpu_transport.cpp)
foreach(name IN ITEMS nvshmem gin)
  if(TARGET ferry_${name})
    string(TOUPPER FERRY_TESTS_${name} definition)
    target_compile_definitions(ferry_test_cases PRIVATE ${definition})
  endif()
endforeach()
