// The CUDA kernels of a dispatch within one node that may be low-latency: one for each `FastPath`. Where that
// gives up, or the call has none, the general code goes on.
#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/fast_path_kernels.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/dispatch.hpp"
#include "kernels/low_latency/fast/dispatch_receive.hpp"

namespace ferry {

FERRY_GENERAL_CODE void general_dispatch(const Node& node, const DispatchCall& given,
                                         const ScatterGeometry& geometry, StepProgress progress) {
  CudaWarp warp;
  run_dispatch<Scope::kLowLatency>(warp, CudaScatters<Scope::kLowLatency>{geometry}, node,
                                   with_constants(given), geometry.tuning, progress);
}

template <int32_t kPath>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_low_latency_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                               const __grid_constant__ ScatterGeometry geometry) {
  CudaWarp warp;
  StepProgress progress;
  await_previous_kernel(node, given);
  if (!run_fast_dispatch(warp, CudaScatters<Scope::kLowLatency>{geometry}, node, with_constants(given),
                         {kPath}, progress)) {
    general_dispatch(node, given, geometry, progress);
  }
}

#ifndef __CUDACC_RTC__
const void* low_latency_dispatch_kernel(FastPath path) {
  return kernel_with<&FastPath::is_of_dispatch>(
      path, [&]<int32_t kPath>() { return ferry_low_latency_dispatch<kPath>; });
}
#endif

}  // namespace ferry
