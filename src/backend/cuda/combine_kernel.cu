#include "backend/cuda/fast_path.hpp"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/reduce.cuh"
#include "kernels/steps.hpp"

namespace ferry {

template <Scope kScope, Type kType, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ ReduceGeometry geometry) {
  const auto& call = with_constants(given);
  Warp warp;
  if constexpr (kScope == Scope::kSend || kScope == Scope::kReceive) {
    if (is_common(call, true)) {
      const CombineCall common = as_common(call, true);
      CudaReducer<kType, false> reducer(common, geometry, CudaWarp::scratch());
      if (run_low_latency_combine<kScope, true>(warp, reducer, node, common, geometry.tuning)) return;
    }
  }
  constexpr bool kPlain = kScope == Scope::kPlain;
  const CombineCall common = kPlain || kScope == Scope::kHighThroughput ? as_common(call, false) : call;
  const CombineCall narrowed = kPlain ? as_plain(common) : common;
  CudaReducer<kType, kScope != Scope::kSend> reducer(narrowed, geometry, CudaWarp::scratch());
  run_combine<(kPlain ? Scope::kHighThroughput : kScope)>(warp, reducer, node, narrowed, geometry.tuning);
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
