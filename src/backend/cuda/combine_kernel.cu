// The CUDA kernel of a combine. It runs kernels/combine.hpp with this backend's warp and reducers. It is
// compiled once for each `Scope`, and by the JIT. `Scope::kLowLatency` has low_latency_combine_kernel.cu.
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/quantizing_reducer.cuh"
#include "backend/cuda/reduce.cuh"
#include "kernels/combine.hpp"

namespace ferry {

template <Scope kScope, Type kType, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ ReduceGeometry geometry) {
  using Rows = std::conditional_t<is_quantized(kScope), QuantizingReducers, CudaReducers<kType>>;
  Warp warp;
  run_combine<kScope>(warp, Rows{geometry}, node, with_constants(given), geometry.tuning);
}

#ifdef FERRY_SCOPE
template <>
const void* combine_kernel<Scope::FERRY_SCOPE>(Type type) {
  constexpr Scope kScope = Scope::FERRY_SCOPE;
  // One quantising kernel serves all types.
  constexpr Type kForFloat16 = is_quantized(kScope) ? Type::kBFloat16 : Type::kFloat16;
  constexpr Type kForFloat32 = is_quantized(kScope) ? Type::kBFloat16 : Type::kFloat32;
  if (type == Type::kBFloat16) return reinterpret_cast<const void*>(ferry_combine<kScope, Type::kBFloat16>);
  if (type == Type::kFloat16) return reinterpret_cast<const void*>(ferry_combine<kScope, kForFloat16>);
  return reinterpret_cast<const void*>(ferry_combine<kScope, kForFloat32>);
}
#endif

}  // namespace ferry
