// The arithmetic of reduce.cuh: a lane's FP32 sum over part of a row, in each row type.
#pragma once

#include <cstring>

#include "common/portable.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// Converts between a 32-bit word of a row and its elements. In PTX, because NVRTC has no CUDA headers.
template <Type kType>
struct Word {
  static constexpr int kElements = kType == Type::kFloat32 ? 1 : 2;

  static FERRY_WORK float element(uint32_t word, int index) {
    if constexpr (kType == Type::kBFloat16) {
      return __uint_as_float(index == 0 ? word << 16 : word & 0xffff0000U);
    } else if constexpr (kType == Type::kFloat16) {
      float value;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> 16 * index)));
      return value;
    } else {
      return __uint_as_float(word);
    }
  }

  static FERRY_WORK uint32_t pack(float low, float high) {
    uint32_t word;
    if constexpr (kType == Type::kBFloat16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else if constexpr (kType == Type::kFloat16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    } else {
      word = __float_as_uint(low);
    }
    return word;
  }

  /// Of two FP16 elements. Adding zero turns -0 into +0.
  static FERRY_WORK uint32_t plus_zero(uint32_t word) {
    static_assert(kType == Type::kFloat16);
    asm("add.rn.f16x2 %0, %0, %1;" : "+r"(word) : "r"(0));
    return word;
  }

  static FERRY_WORK float round(float value) {
    // A BF16 value in the upper half of a word is that value in FP32.
    if constexpr (kType == Type::kBFloat16) return __uint_as_float(pack(0, value));
    return element(pack(value, 0), 0);
  }
};

/// These two take the widest accesses that the address allows. Of the words, `bytes` are within the row.
template <int kWords>
FERRY_WORK void load_words(const std::byte* from, int32_t bytes, uint32_t (&words)[kWords]) {
  if (reinterpret_cast<uintptr_t>(from) % 16 == 0 && bytes >= kWords * 4) {
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      const uint4 vector = reinterpret_cast<const uint4*>(from)[i];
      memcpy(words + i * 4, &vector, sizeof vector);
    }
    return;
  }
  const auto* halves = reinterpret_cast<const uint16_t*>(from);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    words[i] = (i * 4 < bytes ? halves[i * 2] : 0U) | (i * 4 + 2 < bytes ? halves[i * 2 + 1] : 0U) << 16;
  }
}

template <int kWords>
FERRY_WORK void store_words(std::byte* to, int32_t bytes, const uint32_t (&words)[kWords]) {
  if (reinterpret_cast<uintptr_t>(to) % 16 == 0 && bytes >= kWords * 4) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) {
      reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kWords * 2; ++i) {
    if (i * 2 < bytes) {
      reinterpret_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
    }
  }
}

/// The intrinsics keep the compiler from fusing or splitting any operation, since the bits are promised.
template <Type kType, int kWords>
class LaneSum {
 public:
  using Words = uint32_t[kWords];

  FERRY_WORK void add(const Words& words, float weight) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums_[i] = __fmaf_rn(weight, Word<kType>::element(words[i / kPerWord], i % kPerWord), sums_[i]);
    }
  }

  FERRY_WORK void add_four(int first, float4 values, float weight) {
    const float each[] = {values.x, values.y, values.z, values.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums_[first + i] = __fmaf_rn(weight, each[i], sums_[first + i]);
  }

  FERRY_WORK void add_rounded(const LaneSum& group) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums_[i] = __fadd_rn(sums_[i], Word<kType>::round(group.sums_[i]));
  }

  FERRY_WORK void round_into(Words& words) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] = Word<kType>::pack(sums_[i * kPerWord], sums_[(i + 1) * kPerWord - 1]);
    }
  }

 private:
  static constexpr int kPerWord = Word<kType>::kElements;
  static constexpr int kCount = kWords * kPerWord;

  float sums_[kCount] = {};
};

}  // namespace ferry
