// A lane's FP32 sums over part of a row, in each row type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "ferry/types.hpp"
#include "core/portable.hpp"

namespace ferry {

/// Converts between a 32-bit word of a row and its elements.
template <Type kType>
struct Word {
  static constexpr int kElements = kType == Type::kFloat32 ? 1 : 2;

  static FERRY_WORK float element(uint32_t word, int index) {
    if constexpr (kType == Type::kBFloat16) {
      return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000U);
    } else if constexpr (kType == Type::kFloat16) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> 16 * index)));
    } else {
      return __uint_as_float(word);
    }
  }

  static FERRY_WORK uint32_t pack(const float* elements) {
    uint32_t word;
    if constexpr (kType == Type::kBFloat16) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(elements[0], elements[1]);
      memcpy(&word, &pair, sizeof word);
    } else if constexpr (kType == Type::kFloat16) {
      const __half2_raw pair = __floats2half2_rn(elements[0], elements[1]);
      memcpy(&word, &pair, sizeof word);
    } else {
      word = __float_as_uint(elements[0]);
    }
    return word;
  }
};

/// A running total and the sum of the open group, for `kWords` words. The intrinsics keep the compiler
/// from fusing or splitting any operation, since the bits are promised.
template <Type kType, int kWords>
class Sums {
 public:
  FERRY_WORK void add_to_total(const uint32_t (&words)[kWords], float weight) { accumulate(total_, words, weight); }
  FERRY_WORK void add_to_group(const uint32_t (&words)[kWords], float weight) { accumulate(group_, words, weight); }

  FERRY_WORK void close_group() {
    uint32_t rounded[kWords];
    take(group_, rounded);
    add_to_total(rounded, 1.0F);
  }

  /// Rounds the total, and starts a new one.
  FERRY_WORK void take_total(uint32_t (&words)[kWords]) { take(total_, words); }

 private:
  static constexpr int kPerWord = Word<kType>::kElements;
  using Elements = float[kWords * kPerWord];

  static FERRY_WORK void accumulate(Elements& sums, const uint32_t (&words)[kWords], float weight) {
#pragma unroll
    for (int i = 0; i < kWords * kPerWord; ++i) {
      sums[i] = __fmaf_rn(weight, Word<kType>::element(words[i / kPerWord], i % kPerWord), sums[i]);
    }
  }

  static FERRY_WORK void take(Elements& sums, uint32_t (&words)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = Word<kType>::pack(sums + i * kPerWord);
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  Elements total_ = {};
  Elements group_ = {};
};

}  // namespace ferry
