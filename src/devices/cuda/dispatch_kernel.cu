#include "devices/cuda/fan_out.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/dispatch.hpp"

namespace ferry {

__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall call,
                   const __grid_constant__ FanOutGeometry geometry) {
  extern __shared__ __align__(kLineBytes) std::byte shared[];
  WarpTeam team;
  WarpFanOut mover(call, geometry, shared);
  run_dispatch(team, mover, node, call, geometry.pace);
}

const void* dispatch_kernel() { return reinterpret_cast<const void*>(ferry_dispatch); }

}  // namespace ferry
