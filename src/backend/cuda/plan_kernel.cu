// The CUDA kernels that move no rows: the plan that precedes a high-throughput dispatch (see
// plan_kernel.cuh), and the counts of `dispatch_layout`.
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/plan_kernel.cuh"
#include "kernels/plan/dispatch_layout.hpp"

namespace ferry {

__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_dispatch_layout(const __grid_constant__ DispatchLayoutCall call) {
  CudaWarp warp;
  count_dispatch_layout(warp, call);
}

const void* dispatch_layout_kernel() { return reinterpret_cast<const void*>(ferry_dispatch_layout); }

const void* plan_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_plan<true> : ferry_plan<false>);
}

}  // namespace ferry
