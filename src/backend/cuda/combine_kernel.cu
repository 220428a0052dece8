// The CUDA kernel of a combine. It runs kernels/combine.hpp with this backend's warp and reducer, and tries
// the fast path first in a low-latency half. It is compiled once for each `Scope`, and by the JIT.
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/reduce.cuh"
#include "kernels/combine.hpp"

namespace ferry {

template <Scope kScope, Type kType, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ ReduceGeometry geometry) {
  const auto& call = with_constants(given);
  Warp warp;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (serves<LowLatencyFastPath>(call)) {
      const CombineCall usual = specialized<LowLatencyFastPath>(call);
      CudaReducer<kType, false> reducer(usual, geometry, CudaWarp::scratch());
      if (run_low_latency_combine<kScope, LowLatencyFastPath>(warp, reducer, node, usual, geometry.tuning))
        return;
    }
  }
  using Path = PathFor<kScope>;
  const CombineCall narrowed = specialized<Path>(call);
  CudaReducer<kType, kScope != Scope::kSend> reducer(narrowed, geometry, CudaWarp::scratch());
  run_combine<kScope, Path>(warp, reducer, node, narrowed, geometry.tuning);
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
