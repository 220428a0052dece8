// What the low-latency kernels share. Each is one `FastPath`, followed by a call of the general code.
#pragma once

#include "backend/cuda/cuda_warp.cuh"
#include "common/calls.hpp"

// The kernels share one copy of the general code: see cmake/Kernels.cmake. The JIT makes one kernel at a
// time.
#ifdef __CUDACC_RTC__
#define FERRY_GENERAL_CODE FERRY_WORK
#else
#define FERRY_GENERAL_CODE FERRY_OUT_OF_LINE
#endif

namespace ferry {

/// Waits for the kernel before. Meanwhile each warp fetches a line of the arguments into the constant cache,
/// or the fast path would miss them one after another.
template <class Call>
FERRY_WORK void await_previous_kernel(const Node& node, const Call& call) {
  constexpr int32_t kWordsInLine = 16;
  const int32_t word = CudaWarp::warp() * kWordsInLine;
  const int32_t both = reinterpret_cast<const int32_t*>(&node)[word] ^
                       reinterpret_cast<const int32_t*>(&call)[min<int32_t>(word, sizeof call / 4 - 1)];
  // A barrier that takes the words keeps the compiler from dropping the loads.
  CudaWarp::sync_block(both != 0);
  ptx::await_previous_kernel();
}

#ifndef __CUDACC_RTC__
/// Returns `kernel_of<bits>()` for a path of which `kIsPath` holds, and otherwise `kernel_of<0>()`.
template <bool (FastPath::*kIsPath)() const, int32_t kBits = FastPath::kAllBits, class KernelOf>
const void* kernel_with(FastPath path, KernelOf kernel_of) {
  if constexpr (kBits == 0 || (FastPath{kBits}.*kIsPath)()) {
    if (kBits == 0 || path.bits == kBits) {
      return reinterpret_cast<const void*>(kernel_of.template operator()<kBits>());
    }
  }
  return kernel_with<kIsPath, max(kBits - 1, 0)>(path, kernel_of);
}
#endif

}  // namespace ferry
