// The CUDA kernel of a dispatch. It runs kernels/dispatch.hpp with this backend's warp and scatters. It is
// compiled once for each `Scope`, and by the JIT.
#include "backend/cuda/bulk_scatter.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "kernels/dispatch.hpp"

namespace ferry {

template <Scope kScope>
struct CudaScatters {
  const ScatterGeometry& geometry;

  static FERRY_WORK CudaRegisterScatter<kScope> scatter(const DispatchCall& call) {
    return CudaRegisterScatter<kScope>(call);
  }
  FERRY_WORK CudaBulkScatter<kScope> bulk_scatter(const DispatchCall& call) const {
    return {call, geometry, CudaWarp::scratch()};
  }
};

template <Scope kScope, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_dispatch(const __grid_constant__ Node node, const __grid_constant__ DispatchCall given,
                   const __grid_constant__ ScatterGeometry geometry) {
  Warp warp;
  if constexpr (kScope == Scope::kLowLatency) ptx::await_previous_kernel();
  run_dispatch<kScope>(warp, CudaScatters<kScope>{geometry}, node, with_constants(given), geometry.tuning);
}

#ifdef FERRY_SCOPE
template <>
const void* dispatch_kernel<Scope::FERRY_SCOPE>() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::FERRY_SCOPE>);
}
#endif

}  // namespace ferry
