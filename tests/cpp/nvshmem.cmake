# Runs Ferry's quiet on the host, against the functions in the installed NVSHMEM's headers that choose the queue
# pairs. The headers compile only for a GPU, so those functions are cut out of them into the build folder.
# A build without the plugin has this test if FERRY_NVSHMEM_ROOT is set.
block()
  set(folders ${FERRY_NVSHMEM_ROOT}/include)
  if(TARGET ferry_nvshmem)
    get_target_property(folders ferry_nvshmem INCLUDE_DIRECTORIES)
  elseif(NOT FERRY_NVSHMEM_ROOT)
    return()
  endif()
  find_path(root nvshmem_host.h PATHS ${folders} NO_CACHE NO_DEFAULT_PATH REQUIRED)
  find_file(constants NAMES c_api/nvshmem_api_constants.h device_host_transport/nvshmem_constants.h
    PATHS ${root} NO_CACHE NO_DEFAULT_PATH REQUIRED)
  file(STRINGS ${constants} has_queue_pairs REGEX NVSHMEMX_QP_DEFAULT)
  if(NOT has_queue_pairs)
    return()  # Before 3.5.19.
  endif()

  # Appends to `code` the text of `header` from the first match of `start` up to the next `end`.
  function(ferry_cut_from header start end)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(READ ${header} text)
    string(REGEX MATCH "${start}.*" text "${text}")
    string(FIND "${text}" "${end}" length)
    if(length EQUAL -1)
      message(FATAL_ERROR "Ferry: ${header} has no match for '${start}'; adapt ${CMAKE_CURRENT_LIST_FILE} to it")
    endif()
    string(SUBSTRING "${text}" 0 ${length} text)
    set(code "${code}${text}${end}\n" PARENT_SCOPE)
  endfunction()

  set(code "#include \"${constants}\"\n")
  set(template "template <[^>]*>\n[^\n]* void ")
  set(transports ${root}/non_abi/device/pt-to-pt)
  ferry_cut_from(${transports}/ibgda_device.cuh "${template}nvshmemi_ibgda_qp_quiet\\(" "\n}\n")
  if(EXISTS ${transports}/gdaki_device.cuh)
    # From 3.9 on the function only calls one whose name ends in _impl, which has a second template parameter.
    ferry_cut_from(${transports}/gdaki_device.cuh "${template}nvshmemi_gdaki_qp_quiet(_impl)?\\(" "\n}\n")
    if(code MATCHES "nvshmemi_gdaki_qp_quiet_impl")
      string(APPEND code "#define FERRY_GDAKI_QUIET nvshmemi_gdaki_qp_quiet_impl<0, 0>\n")
    else()
      string(APPEND code "#define FERRY_GDAKI_QUIET nvshmemi_gdaki_qp_quiet<0>\n")
    endif()
  endif()
  set(generated ${CMAKE_CURRENT_BINARY_DIR}/nvshmem)
  file(CONFIGURE OUTPUT ${generated}/nvshmem_quiet_functions.hpp CONTENT "@code@" @ONLY)

  add_executable(ferry_nvshmem_tests nvshmem_quiet_test.cpp)
  target_include_directories(ferry_nvshmem_tests PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(ferry_nvshmem_tests SYSTEM PRIVATE ${root} ${generated})
  target_link_libraries(ferry_nvshmem_tests PRIVATE ferry_flags GTest::gtest_main)
  target_compile_options(ferry_nvshmem_tests PRIVATE -O0)
  gtest_discover_tests(ferry_nvshmem_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 60)
endblock()
