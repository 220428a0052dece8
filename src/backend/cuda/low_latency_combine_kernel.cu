// The CUDA kernels of a combine within one node that may be low-latency: one for each `FastPath` and type.
// Where that gives up, or the call has none, the general code goes on.
#include "backend/cuda/fast_path_kernels.cuh"
#include "backend/cuda/jit/constants.cuh"
#include "backend/cuda/kernels.hpp"
#include "backend/cuda/reduce.cuh"
#include "kernels/combine.hpp"
#include "kernels/low_latency/fast/combine.hpp"

namespace ferry {

template <Type kType>
FERRY_GENERAL_CODE void general_combine(const Node& node, const CombineCall& given,
                                        const ReduceGeometry& geometry, StepProgress progress) {
  CudaWarp warp;
  run_combine<Scope::kLowLatency>(warp, CudaReducers<kType>{geometry}, node, with_constants(given),
                                  geometry.tuning, progress);
}

template <int32_t kPath, Type kType>
__global__ void __launch_bounds__(kRowWarps * 32, 1)
    ferry_low_latency_combine(const __grid_constant__ Node node, const __grid_constant__ CombineCall given,
                              const __grid_constant__ ReduceGeometry geometry) {
  CudaWarp warp;
  StepProgress progress;
  await_previous_kernel(node, given);
  if (!run_fast_combine(warp, CudaReducers<kType>{geometry}, node, with_constants(given), geometry.tuning,
                        {kPath}, progress)) {
    general_combine<kType>(node, given, geometry, progress);
  }
}

#ifndef __CUDACC_RTC__
const void* low_latency_combine_kernel(FastPath path, Type type) {
  if (type == Type::kFloat32)
    return reinterpret_cast<const void*>(ferry_low_latency_combine<0, Type::kFloat32>);
  return kernel_with<&FastPath::is_of_combine>(path, [&]<int32_t kPath>() {
    return type == Type::kBFloat16 ? ferry_low_latency_combine<kPath, Type::kBFloat16>
                                   : ferry_low_latency_combine<kPath, Type::kFloat16>;
  });
}
#endif

}  // namespace ferry
