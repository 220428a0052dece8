#include "devices/cuda/fan_in.cuh"
#include "devices/cuda/jit/constants.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/steps.hpp"

namespace ferry {

template <Reach kReach, Type kType>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ FanInGeometry geometry) {
  const auto& call = with_constants(given);
  WarpTeam team;
  WarpFanIn<kType> mover(call, geometry, WarpTeam::scratch());
  run_combine<kReach == Reach::kAcross, kReach != Reach::kStream>(team, mover, node, call, geometry.pace);
}

#ifndef __CUDACC_RTC__
template <>
const void* combine_kernel<Reach::FERRY_REACH>(Type type) {
  constexpr Reach kReach = Reach::FERRY_REACH;
  if (type == Type::kBFloat16) return reinterpret_cast<const void*>(ferry_combine<kReach, Type::kBFloat16>);
  if (type == Type::kFloat16) return reinterpret_cast<const void*>(ferry_combine<kReach, Type::kFloat16>);
  return reinterpret_cast<const void*>(ferry_combine<kReach, Type::kFloat32>);
}
#endif

}  // namespace ferry
