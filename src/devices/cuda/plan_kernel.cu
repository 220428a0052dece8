#include <cstdio>
#include "devices/cuda/geometry.hpp"
#include "devices/cuda/kernels.hpp"
#include "devices/cuda/warp_team.cuh"
#include "protocol/plan.hpp"

namespace ferry {

template <int W>
__global__ void __launch_bounds__(W * 32, 1)
    ferry_plan(const __grid_constant__ Node node, const __grid_constant__ PlanCall call) {
  WarpTeam team;
#ifdef FERRY_TRACE
  if (call.align == 3 && node.rank == 1 && threadIdx.x == 0 && blockIdx.x == 0) {
    for (int w = 0; w < 2; ++w) { int m[16]; for (int i = 0; i < 16; ++i) m[i] = (ferry_marks[w][i] - ferry_marks[0][0]) / 1000;
      printf("marks begin %d sort %d B %d scanB %d met %d lay %d number %d pub %d B %d clear %d await %d cntB %d ordB %d resolve %d leave %d\n", m[1], m[2], m[3], m[4], w ? m[15] : 0, m[5], m[6], m[7], m[8], m[9], m[10], m[11], m[12], m[13], m[14]); }
  }
#endif
  run_plan(team, node, call);
}

const void* plan_kernel() { return getenv("X_PW") ? (const void*)ferry_plan<16> : (const void*)ferry_plan<32>; }

}  // namespace ferry
