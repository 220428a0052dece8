#include "devices/cuda/fan_out.cuh"
#include "devices/cuda/jit/constants.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/steps.hpp"

namespace ferry {

template <Reach kReach>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ FanOutGeometry geometry) {
  const auto& call = with_constants(given);
  WarpTeam team;
  WarpSpreader<true> spreader(call);
  const auto make_mover = [&] { return WarpFanOut(call, geometry, WarpTeam::scratch()); };
  run_dispatch<kReach == Reach::kAcross, kReach != Reach::kStream>(team, spreader, make_mover, node, call,
                                                                   geometry.pace);
}

#ifndef __CUDACC_RTC__
template <>
const void* dispatch_kernel<Reach::FERRY_REACH>() {
  return reinterpret_cast<const void*>(ferry_dispatch<Reach::FERRY_REACH>);
}
#endif

}  // namespace ferry
