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
