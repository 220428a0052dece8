// The CUDA kernels that balance a dispatch: see kernels/balance/balance.hpp.
#include "backend/cuda/cuda_warp.cuh"
#include "backend/cuda/kernels.hpp"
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
  assign_slots(warp, call);
}

const void* count_entries_kernel() { return reinterpret_cast<const void*>(ferry_count_entries); }
const void* assign_slots_kernel() { return reinterpret_cast<const void*>(ferry_assign_slots); }

}  // namespace ferry
