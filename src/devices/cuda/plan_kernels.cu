#include "devices/cuda/geometry.hpp"
#include "devices/cuda/kernels.hpp"
#include "devices/cuda/warp_team.cuh"
#include "protocol/count.hpp"

namespace ferry {

__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_count(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  WarpTeam team;
  run_count(team, node, call);
}

__global__ void __launch_bounds__(kPlannerWarps * 32, 1)
    ferry_list(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  WarpTeam team;
  run_list(team, node, call);
}

const void* count_kernel() { return reinterpret_cast<const void*>(ferry_count); }
const void* list_kernel() { return reinterpret_cast<const void*>(ferry_list); }

}  // namespace ferry
