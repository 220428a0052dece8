// The CUDA kernel of a combine. It runs kernels/combine.hpp with this backend's warp and reducers. It is
// compiled once for each `Scope`, and by the JIT. `Scope::kLowLatency` has low_latency_combine_kernel.cu.
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/plain_quantizing_reducer.cuh"
#include "backend/cuda/quantizing_reducer.cuh"
#include "backend/cuda/reduce.cuh"
#include "kernels/combine.hpp"

namespace ferry {

template <Scope kScope, Type kType, class Warp = CudaWarp>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                  const __grid_constant__ ReduceGeometry geometry) {
  using Reducers =
      CudaReducers<kType, kScope == Scope::kBuffered ? ptx::Keep::kNormally : ptx::Keep::kBriefly>;
  using Rows = std::conditional_t<is_plain_quantized(kScope), PlainQuantizingReducers<kType>,
                                  std::conditional_t<is_quantized(kScope), QuantizingReducers, Reducers>>;
  Warp warp;
  run_combine<kScope>(warp, Rows{geometry}, node, with_constants(given), geometry.tuning);
}

#ifndef __CUDACC_RTC__
template <Scope kScope, Type kType>
const void* combine_kernel() {
  return reinterpret_cast<const void*>(ferry_combine<kScope, kType>);
}
#endif

}  // namespace ferry
