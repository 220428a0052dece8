# Adds run-time specialisation to ferry_objects. Only its toolchain needs CUDA, so any build can test the rest.
file(GLOB ferry_embedded CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
  ${PROJECT_SOURCE_DIR}/include/ferry/types.hpp
  common/*.hpp
  kernels/*.hpp
  kernels/*/*.hpp
  kernels/*/*/*.hpp
  backend/cuda/*.cu
  backend/cuda/*.cuh
  backend/cuda/*.hpp
  backend/cuda/jit/*.cuh)
list(TRANSFORM ferry_embedded PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE ferry_embedded_paths)
set(ferry_embedded_output ${CMAKE_CURRENT_BINARY_DIR}/embedded_files.cpp)
add_custom_command(OUTPUT ${ferry_embedded_output}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${ferry_embedded}"
          -DOUTPUT=${ferry_embedded_output} -P ${CMAKE_CURRENT_LIST_DIR}/Embed.cmake
  DEPENDS ${ferry_embedded_paths} ${CMAKE_CURRENT_LIST_DIR}/Embed.cmake
  COMMENT "Embedding the kernels' source"
  VERBATIM)

set_source_files_properties(${ferry_embedded_output} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(ferry_objects PRIVATE
  ${ferry_embedded_output}
  backend/cuda/jit/kernel_cache.cpp
  backend/cuda/jit/kernel_source.cpp
  backend/cuda/jit/nvrtc.cpp
  backend/cuda/jit/compile_options.cpp
  backend/cuda/jit/jit.cpp)
if(FERRY_WITH_CUDA)
  target_sources(ferry_objects PRIVATE backend/cuda/jit/cuda_toolchain.cpp)
endif()
