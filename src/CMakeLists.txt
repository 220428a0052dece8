# Compiled once, for the shared library, the Python module and the tests.
file(GLOB ferry_sources CONFIGURE_DEPENDS
  common/*.cpp bootstrap/*.cpp net/*.cpp net/proxy/*.cpp fault/*.cpp runtime/*.cpp)
add_library(ferry_objects OBJECT
  ${ferry_sources}
  net/gpu_initiated/gpu_context.cpp
  backend/cpu/cpu_device.cpp
  backend/cpu/quantize.cpp
  backend/cpu/quantized_sum.cpp
  backend/cpu/sum.cpp
  backend/cpu/cpu_warp.cpp
  backend/cuda/geometry.cpp)
target_include_directories(ferry_objects PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(ferry_objects PUBLIC Threads::Threads ferry_flags ${CMAKE_DL_LIBS})
# For python/native/decode_code.ld. Builds without Python have it too, so that all share a compiler cache.
target_compile_options(ferry_objects PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-ffunction-sections>)
include(${PROJECT_SOURCE_DIR}/cmake/Plugin.cmake)
file(GLOB ferry_plugins CONFIGURE_DEPENDS net/plugins/*/CMakeLists.txt)
foreach(plugin IN LISTS ferry_plugins)
  cmake_path(GET plugin PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
if(FERRY_WITH_CUDA OR FERRY_TESTS)
  include(${PROJECT_SOURCE_DIR}/cmake/Jit.cmake)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(ferry_objects PRIVATE backend/cpu/sum_avx2.cpp backend/cpu/sum_avx512.cpp)
  set_source_files_properties(backend/cpu/sum_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(backend/cpu/sum_avx512.cpp PROPERTIES COMPILE_OPTIONS "-mavx512f")
endif()

if(FERRY_WITH_CUDA)
  include(${PROJECT_SOURCE_DIR}/cmake/Kernels.cmake)
  target_sources(ferry_objects PRIVATE
    backend/cuda/cuda_device.cpp
    backend/cuda/device_memory.cpp
    backend/cuda/runtime.cpp)
  list(JOIN CMAKE_CUDA_ARCHITECTURES ", " ferry_architectures)
  target_compile_definitions(ferry_objects PUBLIC FERRY_WITH_CUDA)
  set_source_files_properties(backend/cuda/cuda_device.cpp PROPERTIES
    COMPILE_DEFINITIONS "FERRY_CUDA_ARCHITECTURES=\"${ferry_architectures}\"")
  target_compile_options(ferry_objects PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
  target_link_libraries(ferry_objects PUBLIC CUDA::cudart_static)
  # The application's own CUDA runtime must not be confused with this one.
  target_link_options(ferry_objects INTERFACE LINKER:--exclude-libs,ALL)
endif()
