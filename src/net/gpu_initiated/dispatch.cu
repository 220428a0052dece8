// Instantiates the internode dispatch kernel for GPU-initiated transports.
#include "backend/cuda/dispatch_kernel.cu"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* gpu_transport_dispatch_kernel() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::kAcross, GpuTransportWarp>);
}

}  // namespace ferry
