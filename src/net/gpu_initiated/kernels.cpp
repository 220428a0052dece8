#include "net/gpu_initiated/kernels.hpp"

#include "backend/cuda/runtime.hpp"
#include "common/text.hpp"

namespace ferry {

void load_gpu_transport_kernels(int device) {
  const int shared_bytes = attribute_of(device, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  for (const void* kernel :
       {gpu_transport_plan_kernel(), gpu_transport_dispatch_kernel(),
        gpu_transport_combine_kernel(Type::kBFloat16), gpu_transport_combine_kernel(Type::kFloat16),
        gpu_transport_combine_kernel(Type::kFloat32)}) {
    cudaFuncAttributes attributes{};
    const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel);
    // Linked device code has no PTX for a later GPU to fall back on.
    if (code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction) {
      throw Error(concat("the transport's plugin has no kernels for SM",
                         attribute_of(device, cudaDevAttrComputeCapabilityMajor),
                         attribute_of(device, cudaDevAttrComputeCapabilityMinor),
                         "; rebuild with it in CMAKE_CUDA_ARCHITECTURES"));
    }
    check(code, "loading the transport's kernels");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }
}

void launch_gpu_transport_kernel(const Device::Launch& launch) {
  using Step = Device::Launch::Step;
  const void* kernel = gpu_transport_plan_kernel();
  if (launch.step == Step::kDispatch) kernel = gpu_transport_dispatch_kernel();
  if (launch.step == Step::kCombine) kernel = gpu_transport_combine_kernel(launch.type);
  check(cudaLaunchKernel(kernel, dim3(launch.blocks), dim3(launch.threads), launch.arguments,
                         launch.shared_bytes, static_cast<cudaStream_t>(launch.stream)),
        "launching a kernel");
}

}  // namespace ferry
