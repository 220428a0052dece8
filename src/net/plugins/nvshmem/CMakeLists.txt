# The NVSHMEM plugin. Only it links NVSHMEM.
ferry_plugin_option(nvshmem)
set(FERRY_NVSHMEM_ROOT "" CACHE PATH "Holds NVSHMEM's include/ and lib/. By default pip's wheel, or the system's")
if(NOT FERRY_WITH_CUDA)
  ferry_plugin_missing(nvshmem "this build is CPU-only")
endif()
include(../../gpu_initiated/GpuTransport.cmake)

ferry_library_roots(roots nvshmem "${FERRY_NVSHMEM_ROOT}")
set(only "")
if(roots)
  set(only NO_DEFAULT_PATH)
endif()
set(major ${CUDAToolkit_VERSION_MAJOR})
find_path(includes nvshmem_host.h HINTS ${roots} PATH_SUFFIXES include nvshmem_${major} NO_CACHE ${only})
find_library(host libnvshmem_host.so.3 HINTS ${roots} PATH_SUFFIXES lib nvshmem/${major} NO_CACHE ${only})
find_library(device libnvshmem_device.a HINTS ${roots} PATH_SUFFIXES lib nvshmem/${major} NO_CACHE ${only})
if(NOT includes OR NOT host OR NOT device)
  ferry_plugin_missing(nvshmem
    "NVSHMEM was not found; run `pip install nvidia-nvshmem-cu${major}`, or set FERRY_NVSHMEM_ROOT to its folder")
endif()
find_file(header nvshmem_version.h PATHS ${includes}/c_api ${includes}/non_abi NO_CACHE NO_DEFAULT_PATH REQUIRED)
ferry_version_in(version ${header}
  NVSHMEM_VENDOR_MAJOR_VERSION NVSHMEM_VENDOR_MINOR_VERSION NVSHMEM_VENDOR_PATCH_VERSION)
if(version VERSION_LESS 3.4.5)
  ferry_plugin_missing(nvshmem "${includes} is of NVSHMEM ${version}; install 3.4.5 or later")
endif()

ferry_add_gpu_transport(nvshmem "NVSHMEM ${version} (${host})" nvshmem ${includes}
  heap.cpp plugin.cpp post.cu preferences.cpp world.cpp)
target_link_libraries(ferry_nvshmem PRIVATE ${device} ${host})
