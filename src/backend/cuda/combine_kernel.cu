#include "backend/cuda/fast_path.hpp"
#include "backend/cuda/reduce.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/steps.hpp"

namespace ferry {

template <Scope kScope, Type kType, class Team = WarpTeam>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ FanInGeometry geometry) {
  const auto& call = with_constants(given);
  Team team;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (is_common(call, true)) {
      const CombineCall common = as_common(call, true);
      WarpFanIn<kType, false> mover(common, geometry, WarpTeam::scratch());
      if (run_quick_combine<kScope, true>(team, mover, node, common, geometry.pace)) return;
    }
  }
  constexpr bool kPlain = kScope == Scope::kPlain;
  const CombineCall common = kPlain || kScope == Scope::kStream ? as_common(call, false) : call;
  const CombineCall narrowed = kPlain ? as_plain(common) : common;
  WarpFanIn<kType, kScope != Scope::kSend> mover(narrowed, geometry, WarpTeam::scratch());
  run_combine<(kPlain ? Scope::kStream : kScope)>(team, mover, node, narrowed, geometry.pace);
}

#ifdef FERRY_SCOPE
template <>
const void* combine_kernel<Scope::FERRY_SCOPE>(Type type) {
  constexpr Scope kScope = Scope::FERRY_SCOPE;
  if (type == Type::kBFloat16) return reinterpret_cast<const void*>(ferry_combine<kScope, Type::kBFloat16>);
  if (type == Type::kFloat16) return reinterpret_cast<const void*>(ferry_combine<kScope, Type::kFloat16>);
  return reinterpret_cast<const void*>(ferry_combine<kScope, Type::kFloat32>);
}
#endif

}  // namespace ferry
