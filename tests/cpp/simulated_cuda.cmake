# The libfabric plugin in GPU memory, over tests/simulated_cuda. That needs a libfabric which knows CUDA, so only
# `scripts/test-rdma --all` builds and runs it.
if(NOT TARGET ferry_libfabric)
  return()
endif()

add_executable(ferry_fabric_gpu_tests EXCLUDE_FROM_ALL
  fabric_gpu_test.cpp ${PROJECT_SOURCE_DIR}/src/net/plugins/libfabric/plugin.cpp)
target_include_directories(ferry_fabric_gpu_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_fabric_gpu_tests PRIVATE
  ferry_libfabric_parts GTest::gmock GTest::gtest_main ${CMAKE_DL_LIBS})
target_compile_options(ferry_fabric_gpu_tests PRIVATE -O0)

# Once the test has loaded a part, its soname makes it the answer to libfabric's request for NVIDIA's library.
function(ferry_add_simulated_cuda part soname)
  set(target ferry_simulated_cuda_${part})
  add_library(${target} MODULE EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/tests/simulated_cuda/${part}.cpp)
  target_link_libraries(${target} PRIVATE ferry_flags)
  target_link_options(${target} PRIVATE LINKER:-soname,${soname})
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET default)
  add_dependencies(ferry_fabric_gpu_tests ${target})
endfunction()
ferry_add_simulated_cuda(driver libcuda.so.1)
ferry_add_simulated_cuda(runtime libcudart.so)
