#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/fast_path.hpp"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/steps.hpp"

namespace ferry {

template <Scope kScope, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ ScatterGeometry geometry) {
  const auto& call = with_constants(given);
  Warp warp;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (is_common(call, true)) {
      const DispatchCall common = as_common(call, true);
      CudaRegisterScatter<kScope> register_scatter(common);
      if (run_low_latency_dispatch<kScope, true>(warp, register_scatter, node, common, geometry.tuning))
        return;
    }
  }
  const DispatchCall narrowed = kScope == Scope::kHighThroughput ? as_common(call, false) : call;
  CudaRegisterScatter<kScope> register_scatter(narrowed);
  const auto make_scatter = [&] { return CudaBulkScatter<kScope>(narrowed, geometry, CudaWarp::scratch()); };
  run_dispatch<kScope>(warp, register_scatter, make_scatter, node, narrowed, geometry.tuning);
}

#ifdef FERRY_SCOPE
template <>
const void* dispatch_kernel<Scope::FERRY_SCOPE>() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::FERRY_SCOPE>);
}
#endif

}  // namespace ferry
