// The macros and small helpers that let one source serve both the host compiler and nvcc.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

// FERRY_SHARED marks arithmetic that the host and the kernels both do, and FERRY_WORK code that a warp
// runs. FERRY_UNROLL is for a loop of independent loads, and FERRY_ROLLED for a short one, whose copies
// would only crowd the instruction cache. FERRY_UNROLL_ALL keeps an array in registers, and FERRY_OUT_OF_LINE
// keeps rare code out of a fast path.
#ifdef __CUDACC__
#define FERRY_SHARED __host__ __device__ __forceinline__
#define FERRY_WORK __device__ __forceinline__
#define FERRY_UNROLL _Pragma("unroll 8")
#define FERRY_PRAGMA(text) _Pragma(#text)
#define FERRY_UNROLL_BY(count) FERRY_PRAGMA(unroll count)
#define FERRY_UNROLL_ALL _Pragma("unroll")
#define FERRY_ROLLED _Pragma("unroll 1")
#define FERRY_OUT_OF_LINE __device__ __noinline__
#else
#define FERRY_SHARED inline
#define FERRY_WORK inline
#define FERRY_UNROLL
#define FERRY_UNROLL_BY(count)
#define FERRY_UNROLL_ALL
#define FERRY_ROLLED
#define FERRY_OUT_OF_LINE
#endif

namespace ferry {

using std::int16_t;
using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class T>
FERRY_SHARED constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FERRY_SHARED constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
FERRY_SHARED constexpr T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}

FERRY_SHARED constexpr int64_t round_up(int64_t value, int64_t unit) { return ceil_div(value, unit) * unit; }

/// `value / unit`, for `0 <= value < 2^20` and `unit > 0`. A GPU has no integer division, and takes 25
/// instructions for one. `value + 0.5` is further from any multiple of `unit` than the reciprocal errs.
FERRY_SHARED int32_t small_quotient(int32_t value, int32_t unit) {
#ifdef __CUDA_ARCH__
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(static_cast<float>(unit)));
  return static_cast<int32_t>((static_cast<float>(value) + 0.5F) * reciprocal);
#else
  return value / unit;
#endif
}

/// Returns its argument, of which nvcc then knows nothing. So it computes the value here and once, and does
/// not spread the arithmetic over all its uses.
template <class T>
FERRY_SHARED T opaque(T value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

/// `std::bit_cast`, which NVRTC lacks.
template <class To, class From>
FERRY_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

FERRY_SHARED int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return std::popcount(bits);
#endif
}

/// `bits` must not be 0.
FERRY_SHARED int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

FERRY_SHARED int highest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return 31 - __clz(static_cast<int>(bits));
#else
  return 31 - std::countl_zero(bits);
#endif
}

FERRY_SHARED constexpr uint32_t bits_below(int bit) { return (1U << bit) - 1; }

template <class T>
FERRY_SHARED T* at_offset(std::byte* base, int64_t offset) {
  return reinterpret_cast<T*>(base + offset);
}

}  // namespace ferry
