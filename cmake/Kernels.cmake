# Adds the kernels to ferry_objects. Each scope has a source of its own, so that they compile side by side.
function(ferry_add_kernel_source name text)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "${text}")
  target_sources(ferry_objects PRIVATE ${source})
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

set(ferry_kernels "#include \"backend/cuda/plan_kernel.cu\"\n")
string(APPEND ferry_kernels "#include \"backend/cuda/balance_kernel.cu\"\n")
string(APPEND ferry_kernels "#include \"backend/cuda/link_probe_kernel.cu\"\n")
foreach(kernel combine dispatch)
  # The general code is a function of its own, which must keep to its callers' registers. Unless it is told not
  # to clone functions, ptxas compiles it anew for each of them, which takes ten times as long.
  ferry_add_kernel_source(${kernel}_LowLatency "#include \"backend/cuda/low_latency_${kernel}_kernel.cu\"\n")
  set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/${kernel}_LowLatency.cu PROPERTIES
    COMPILE_OPTIONS "-maxrregcount=128;-Xptxas=-cloning=no")
endforeach()
foreach(kernel combine_Across dispatch_Across combine_HighThroughput dispatch_HighThroughput combine_Plain
               combine_Buffered dispatch_Buffered combine_QuantizedAcross combine_Quantized)
  string(REGEX MATCH "(.*)_(.*)" _ ${kernel})
  set(text "#define FERRY_SCOPE k${CMAKE_MATCH_2}\n#include \"backend/cuda/${CMAKE_MATCH_1}_kernel.cu\"\n")
  if(FERRY_BUILD_QUICK_KERNELS)
    # Unoptimised, most of the time goes to CUDA's headers. In one source, each template needs its own name.
    set(template ferry_${CMAKE_MATCH_1})
    string(APPEND ferry_kernels
           "#define ${template} ferry_${kernel}\n${text}#undef ${template}\n#undef FERRY_SCOPE\n")
  else()
    ferry_add_kernel_source(${kernel} "${text}")
  endif()
endforeach()
ferry_add_kernel_source(kernels "${ferry_kernels}")
