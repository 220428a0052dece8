#include "devices/cuda/fan_in.cuh"
#include "devices/cuda/kernels.hpp"
#include "protocol/combine.hpp"

namespace ferry {

template <Type kType>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall call,
                  const __grid_constant__ FanInGeometry geometry) {
  extern __shared__ __align__(kLineBytes) std::byte shared[];
  WarpTeam team;
  WarpFanIn<kType> mover(call, geometry, shared);
  run_combine(team, mover, node, call, geometry.pace);
}

const void* combine_kernel(Type type) {
  if (type == Type::kBFloat16) return reinterpret_cast<const void*>(ferry_combine<Type::kBFloat16>);
  if (type == Type::kFloat16) return reinterpret_cast<const void*>(ferry_combine<Type::kFloat16>);
  return reinterpret_cast<const void*>(ferry_combine<Type::kFloat32>);
}

}  // namespace ferry
