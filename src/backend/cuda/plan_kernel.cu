#include "backend/cuda/kernels.hpp"
#include "backend/cuda/plan_kernel.cuh"
#include "kernels/plan/dispatch_layout.hpp"

namespace ferry {

__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_census(const __grid_constant__ CensusCall call) {
  WarpTeam team;
  take_census(team, call);
}

const void* census_kernel() { return reinterpret_cast<const void*>(ferry_census); }

const void* plan_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_plan<true> : ferry_plan<false>);
}

}  // namespace ferry
