# What the plugins that post from kernels share: the kernels, and the search for NVIDIA's wheels.
include_guard(GLOBAL)

# Sets `result` to the folders that may hold a library's include/ and lib/: `root` if given, else pip's wheel
# for this CUDA, where the building Python has it. An isolated build has it in purelib, but not on sys.path.
function(ferry_library_roots result name root)
  if(root)
    set(${result} ${root} PARENT_SCOPE)
    return()
  endif()
  find_program(python NAMES ${Python_EXECUTABLE} python3 NO_CACHE)
  execute_process(
    COMMAND ${python} -c "import sys, sysconfig; print(*filter(None, sys.path), sysconfig.get_path('purelib'), sep=';')"
    OUTPUT_VARIABLE sites OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(roots "")
  foreach(site IN LISTS sites)
    file(GLOB record ${site}/nvidia_${name}_cu${CUDAToolkit_VERSION_MAJOR}-*.dist-info)
    if(record)
      list(APPEND roots ${site}/nvidia/${name})
    endif()
  endforeach()
  set(${result} ${roots} PARENT_SCOPE)
endfunction()

# Sets `result` to the numbers that `header` defines for the macros that follow, joined by dots.
function(ferry_version_in result header)
  set(numbers "")
  foreach(macro IN LISTS ARGN)
    file(STRINGS ${header} line REGEX "^#define ${macro} ")
    string(REGEX MATCH "[0-9]+$" number "${line}")
    list(APPEND numbers ${number})
  endforeach()
  list(JOIN numbers . version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()

# As ferry_add_plugin, with the kernels. `wheel` is the folder of the library's wheel, and the sources that
# follow include post.cu, which defines GpuTransportWarp's operations.
function(ferry_add_gpu_transport name basis wheel includes)
  # They include no library's headers, so one build of them serves every plugin and every version.
  if(NOT TARGET ferry_gpu_transport_kernels)
    set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
    add_library(ferry_gpu_transport_kernels STATIC
      ${here}/combine.cu
      ${here}/dispatch.cu
      ${here}/plan.cu
      ${here}/kernels.cpp
      ${PROJECT_SOURCE_DIR}/src/backend/cuda/runtime.cpp)
    # A function that is not inlined must fit the registers of its kernel, whose launch bounds it does not see.
    set_source_files_properties(${here}/combine.cu ${here}/dispatch.cu PROPERTIES
      SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS --maxrregcount=128)
    set_source_files_properties(${here}/plan.cu PROPERTIES
      SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS --maxrregcount=64)
    set_target_properties(ferry_gpu_transport_kernels PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
    target_include_directories(ferry_gpu_transport_kernels PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
    target_compile_options(ferry_gpu_transport_kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0>)
    target_link_libraries(ferry_gpu_transport_kernels PUBLIC CUDA::cudart_static ferry_flags)
  endif()

  ferry_add_plugin(${name} "${basis}" ${ARGN})
  set(target ferry_${name})
  target_link_libraries(${target} PRIVATE ferry_gpu_transport_kernels)
  # CUDA 13 moved the C++ headers, where only nvcc looks by itself.
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(${target} SYSTEM PRIVATE ${includes} ${cccl})
  # The planner calls the operations too.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--maxrregcount=64>)
  # The application may have its own CUDA runtime, and its own copy of the library's device state.
  target_link_options(${target} PRIVATE
    "$<HOST_LINK:LINKER:--exclude-libs,ALL,-Bsymbolic-functions>" $<HOST_LINK:LINKER:--no-undefined>)
  set_target_properties(${target} PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
  if(SKBUILD)
    set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/../nvidia/${wheel}/lib")
  endif()
endfunction()
