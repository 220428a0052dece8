#include "devices/cuda/fan_out.cuh"
#include "devices/cuda/jit/constants.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/steps.hpp"

namespace ferry {

template <bool kAcross>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ FanOutGeometry geometry) {
  const auto& call = with_constants(given);
  WarpTeam team;
  WarpSpreader<true> spreader(call);
  const auto make_mover = [&] { return WarpFanOut(call, geometry, WarpTeam::scratch()); };
  run_dispatch<kAcross>(team, spreader, make_mover, node, call, geometry.pace);
}

#ifndef __CUDACC_RTC__
const void* dispatch_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_dispatch<true> : ferry_dispatch<false>);
}
#endif

}  // namespace ferry
