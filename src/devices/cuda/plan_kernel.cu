#include "devices/cuda/geometry.hpp"
#include "devices/cuda/kernels.hpp"
#include "devices/cuda/warp_team.cuh"
#include "protocol/plan.hpp"

namespace ferry {

template <bool kAcross>
__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_plan(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  WarpTeam team;
  run_plan<kAcross>(team, node, call);
}

const void* plan_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_plan<true> : ferry_plan<false>);
}

}  // namespace ferry
