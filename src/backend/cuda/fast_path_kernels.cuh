// What the low-latency kernels share. Each is one `FastPath`, followed by a call of the general code.
#pragma once

#include "common/calls.hpp"

// The kernels share one copy of the general code: see cmake/Kernels.cmake. The JIT makes one kernel at a
// time.
#ifdef __CUDACC_RTC__
#define FERRY_GENERAL_CODE FERRY_WORK
#else
#define FERRY_GENERAL_CODE FERRY_OUT_OF_LINE
#endif

namespace ferry {

#ifndef __CUDACC_RTC__
/// Returns `kernel_of<bits>()` for a path whose bits are at most `kBits`, or for none.
template <int32_t kBits, class KernelOf>
const void* kernel_with(FastPath path, KernelOf kernel_of) {
  if constexpr (kBits > 0) {
    if (path.bits != kBits) return kernel_with<max(kBits - 2, 0)>(path, kernel_of);
  }
  return reinterpret_cast<const void*>(kernel_of.template operator()<kBits>());
}
#endif

}  // namespace ferry
