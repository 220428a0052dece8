// The CUDA kernel that plans a high-throughput dispatch: see kernels/plan/plan.hpp. It is in a header because
// each GPU-initiated transport compiles it with its own `Warp`.
#pragma once

#include "backend/cuda/cuda_warp.cuh"
#include "backend/cuda/geometry.hpp"
#include "kernels/dispatch.hpp"

namespace ferry {

template <bool kAcross, class Warp = CudaWarp>
__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_plan(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  Warp warp;
  run_plan<PlanRelay<kAcross, Warp>>(warp, node, call);
}

}  // namespace ferry
