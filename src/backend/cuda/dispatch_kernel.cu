// The CUDA kernel of a dispatch. It runs kernels/dispatch.hpp with this backend's warp and scatters. It is
// compiled once for each `Scope`, and by the JIT. `Scope::kLowLatency` has low_latency_dispatch_kernel.cu.
#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/dispatch.hpp"

namespace ferry {

template <Scope kScope, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ ScatterGeometry geometry) {
  Warp warp;
  run_dispatch<kScope>(warp, CudaScatters<kScope>{geometry}, node, with_constants(given), geometry.tuning);
}

#ifndef __CUDACC_RTC__
template <Scope kScope>
const void* dispatch_kernel() {
  return reinterpret_cast<const void*>(ferry_dispatch<kScope>);
}
#endif

}  // namespace ferry
