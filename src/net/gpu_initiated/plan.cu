// Instantiates the internode planning kernel for GPU-initiated transports.
#include "backend/cuda/plan_kernel.cuh"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* gpu_transport_plan_kernel() {
  return reinterpret_cast<const void*>(ferry_plan<true, GpuTransportWarp>);
}

}  // namespace ferry
