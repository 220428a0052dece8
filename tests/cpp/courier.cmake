# The channel logic runs on a simulated courier, and the plugins' choices on a made-up host, so any build tests them.
target_sources(ferry_test_cases PRIVATE
  courier_test.cpp
  courier_plugin_test.cpp
  ${PROJECT_SOURCE_DIR}/src/transports/nvshmem/preferences.cpp
  ${PROJECT_SOURCE_DIR}/src/transports/sysfs/interfaces.cpp
  ${PROJECT_SOURCE_DIR}/src/transports/sysfs/verbs_nics.cpp)
target_sources(ferry_tests PRIVATE support/simulated_courier.cpp)
foreach(name IN ITEMS nvshmem gin)
  if(TARGET ferry_${name})
    string(TOUPPER FERRY_TESTS_${name} definition)
    target_compile_definitions(ferry_test_cases PRIVATE ${definition})
  endif()
endforeach()
