// The CUDA kernel of a dispatch. It runs kernels/dispatch.hpp with this backend's warp and scatters, and
// tries the fast path first in a low-latency half. It is compiled once for each `Scope`, and by the JIT.
#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/dispatch.hpp"

namespace ferry {

template <Scope kScope, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ ScatterGeometry geometry) {
  const auto& call = with_constants(given);
  Warp warp;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (serves<LowLatencyFastPath>(call)) {
      const DispatchCall usual = specialized<LowLatencyFastPath>(call);
      CudaRegisterScatter<kScope> scatter(usual);
      if (run_low_latency_dispatch<kScope, LowLatencyFastPath>(warp, scatter, node, usual, geometry.tuning))
        return;
    }
  }
  using Path = PathFor<kScope>;
  const DispatchCall narrowed = specialized<Path>(call);
  CudaRegisterScatter<kScope> scatter(narrowed);
  const auto make_scatter = [&] { return CudaBulkScatter<kScope>(narrowed, geometry, CudaWarp::scratch()); };
  run_dispatch<kScope, Path>(warp, scatter, make_scatter, node, narrowed, geometry.tuning);
}

#ifdef FERRY_SCOPE
template <>
const void* dispatch_kernel<Scope::FERRY_SCOPE>() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::FERRY_SCOPE>);
}
#endif

}  // namespace ferry
