#include "devices/cuda/fan_in.cuh"
#include "devices/cuda/jit/constants.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/steps.hpp"

namespace ferry {

template <bool kAcross, Type kType>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ FanInGeometry geometry) {
  const auto& call = with_constants(given);
  WarpTeam team;
  WarpFanIn<kType> mover(call, geometry, WarpTeam::scratch());
  run_combine<kAcross>(team, mover, node, call, geometry.pace);
}

#ifndef __CUDACC_RTC__
template <Type kType>
const void* typed_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_combine<true, kType> : ferry_combine<false, kType>);
}

const void* combine_kernel(bool across, Type type) {
  if (type == Type::kBFloat16) return typed_kernel<Type::kBFloat16>(across);
  if (type == Type::kFloat16) return typed_kernel<Type::kFloat16>(across);
  return typed_kernel<Type::kFloat32>(across);
}
#endif

}  // namespace ferry
