// The CUDA kernel that times a link: see kernels/link_probe.hpp.
#include "backend/cuda/cuda_warp.cuh"
#include "backend/cuda/link_probe_kernel.hpp"
#include "kernels/link_probe.hpp"

namespace ferry {

__global__ void __launch_bounds__(LinkProbeCall::kWarps * 32, 1)
    ferry_probe_link(const __grid_constant__ LinkProbeCall call) {
  CudaWarp warp;
  LinkProbe(warp, call).run();
}

const void* link_probe_kernel() { return reinterpret_cast<const void*>(ferry_probe_link); }

}  // namespace ferry
