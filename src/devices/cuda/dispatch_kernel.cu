#include "devices/cuda/fan_out.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/steps.hpp"

namespace ferry {

template <bool kAcross>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall call,
                   const __grid_constant__ FanOutGeometry geometry) {
  extern __shared__ __align__(kLineBytes) std::byte shared[];
  WarpTeam team;
  WarpFanOut mover(call, geometry, shared);
  run_dispatch<kAcross>(team, mover, node, call, geometry.pace);
}

const void* dispatch_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_dispatch<true> : ferry_dispatch<false>);
}

}  // namespace ferry
