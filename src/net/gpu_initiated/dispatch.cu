#include "backend/cuda/dispatch_kernel.cu"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* courier_dispatch_kernel() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::kAcross, CourierTeam>);
}

}  // namespace ferry
