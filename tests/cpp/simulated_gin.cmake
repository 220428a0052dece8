# The network under NCCL's GIN in tests/python/test_gin.py. It needs no header of CUDA or NCCL.
if(NOT TARGET ferry_gin)
  return()
endif()

set(ferry_simulated_gin ${PROJECT_SOURCE_DIR}/tests/simulated_gin)
add_library(ferry_simulated_gin MODULE ${ferry_simulated_gin}/link.cpp ${ferry_simulated_gin}/plugin.cpp)
target_include_directories(ferry_simulated_gin PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ferry_simulated_gin PRIVATE Threads::Threads ferry_flags ${CMAKE_DL_LIBS})
target_compile_options(ferry_simulated_gin PRIVATE -O1)
# NCCL unloads it with the last communicator, and each load would make another CUDA context.
target_link_options(ferry_simulated_gin PRIVATE LINKER:-z,nodelete)
