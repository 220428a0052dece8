// The CUDA kernels that balance a dispatch: see kernels/balance/balance.hpp.
#include "backend/cuda/balance_kernel.hpp"
#include "backend/cuda/cuda_warp.cuh"
#include "kernels/balance/balance.hpp"

namespace ferry {

__global__ void __launch_bounds__(BalanceCall::kLevels * 32, 1)
    ferry_count_entries(const __grid_constant__ BalanceCall call) {
  CudaWarp warp;
  count_entries(warp, call);
}

__global__ void __launch_bounds__(BalanceCall::kLevels * 32, 1)
    ferry_assign_slots(const __grid_constant__ BalanceCall call) {
  CudaWarp warp;
  ptx::await_previous_kernel();  // It may start while the gathering of the counts ends.
  assign_slots(warp, call);
}

__global__ void __launch_bounds__(BalanceCall::kLevels * 32, 1)
    ferry_route_pieces(const __grid_constant__ BalanceCall call) {
  CudaWarp warp;
  route_pieces(warp, call);
}

const void* balance_kernel(BalanceCall::Step step) {
  if (step == BalanceCall::Step::kCount) return reinterpret_cast<const void*>(ferry_count_entries);
  if (step == BalanceCall::Step::kAssign) return reinterpret_cast<const void*>(ferry_assign_slots);
  return reinterpret_cast<const void*>(ferry_route_pieces);
}

}  // namespace ferry
