#include "backend/cuda/fast_path.hpp"
#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/steps.hpp"

namespace ferry {

template <Scope kScope, class Team = WarpTeam>
__global__ void __launch_bounds__(kMoverWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ FanOutGeometry geometry) {
  const auto& call = with_constants(given);
  Team team;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (is_common(call, true)) {
      const DispatchCall common = as_common(call, true);
      WarpSpreader<kScope> spreader(common);
      if (run_quick_dispatch<kScope, true>(team, spreader, node, common, geometry.pace)) return;
    }
  }
  const DispatchCall narrowed = kScope == Scope::kStream ? as_common(call, false) : call;
  WarpSpreader<kScope> spreader(narrowed);
  const auto make_mover = [&] { return WarpFanOut<kScope>(narrowed, geometry, WarpTeam::scratch()); };
  run_dispatch<kScope>(team, spreader, make_mover, node, narrowed, geometry.pace);
}

#ifdef FERRY_SCOPE
template <>
const void* dispatch_kernel<Scope::FERRY_SCOPE>() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::FERRY_SCOPE>);
}
#endif

}  // namespace ferry
