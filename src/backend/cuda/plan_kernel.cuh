#pragma once

#include "backend/cuda/geometry.hpp"
#include "backend/cuda/cuda_warp.cuh"
#include "kernels/plan/plan.hpp"

namespace ferry {

template <bool kAcross, class Team = WarpTeam>
__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_plan(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  Team team;
  run_plan<kAcross>(team, node, call);
}

}  // namespace ferry
