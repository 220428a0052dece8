// The CUDA kernels that move no rows: the plan that precedes a high-throughput dispatch (see
// plan_kernel.cuh), the counts of `dispatch_layout`, and the copy of a route's ids.
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/plan_kernel.cuh"
#include "kernels/plan/dispatch_layout.hpp"

namespace ferry {

__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_dispatch_layout(const __grid_constant__ DispatchLayoutCall call) {
  CudaWarp warp;
  count_dispatch_layout(warp, call);
}

__global__ void ferry_copy_ids(const __grid_constant__ CopyIdsCall call) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 4
  for (int64_t cell = blockIdx.x * blockDim.x + threadIdx.x; cell < call.cells; cell += threads)
    call.copy(cell);
}

const void* copy_ids_kernel() { return reinterpret_cast<const void*>(ferry_copy_ids); }

const void* dispatch_layout_kernel() { return reinterpret_cast<const void*>(ferry_dispatch_layout); }

const void* plan_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_plan<true> : ferry_plan<false>);
}

}  // namespace ferry
