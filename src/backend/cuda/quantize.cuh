// Quantises a row. A lane takes 16 adjacent channels, so 1, 2 or 8 lanes share a scale. A quantised combine
// also sums in this form.
#pragma once

#include "backend/cuda/cuda_warp.cuh"
#include "backend/cuda/sums.cuh"
#include "common/calls.hpp"

namespace ferry {

class LaneChannels {
 public:
  static constexpr int kCount = Quantizer::kUnit / CudaWarp::kLanes;

  /// Channels of a 16-bit type, as they lie in memory.
  struct Packed {
    uint32_t words[kCount / 2];
  };

  /// Of an aligned row, which has all of them or none.
  static FERRY_WORK Packed fetch(const std::byte* from, bool present) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount / 8; ++i) {
      const uint4 vector = present ? reinterpret_cast<const uint4*>(from)[i] : uint4{};
      memcpy(packed.words + i * 4, &vector, sizeof vector);
    }
    return packed;
  }

  FERRY_WORK void unpack(const Packed& packed, Type type) {
    if (type == Type::kBFloat16) {
      unpack<Type::kBFloat16>(packed);
    } else {
      unpack<Type::kFloat16>(packed);
    }
  }

  /// Of any row. `left` channels remain in it, and any beyond them are zero.
  FERRY_WORK void load(const std::byte* from, int32_t left, Type type) {
    if (type == Type::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values_[i] = i < left ? reinterpret_cast<const float*>(from)[i] : 0;
      return;
    }
    Packed packed;
    load_words(from, left * 2, packed.words);
    unpack(packed, type);
  }

  /// Collective. As bits: see `Quantizer::scale_for`.
  FERRY_WORK uint32_t largest_of_block(int32_t lanes) const {
    float largest = 0;
#pragma unroll
    for (const float value : values_) largest = ptx::max_or_nan(largest, fabsf(value));
    uint32_t bits = bits_of(largest);
#pragma unroll
    for (int step = 1; step < 8; step *= 2) {
      if (step < lanes) bits = max(bits, CudaWarp::shuffle(bits, CudaWarp::lane() ^ step));
    }
    return bits;
  }

  FERRY_WORK uint4 encode(const Quantizer& quantizer, const BlockScale& scale) const {
    uint32_t words[4] = {};
    const auto scaled = [&](int i) { return __fmul_rn(values_[i], scale.multiplier); };
    if (quantizer.four_bits()) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) words[i / 8] |= E2M1::encode(scaled(i)) << i % 8 * 4;
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2)
        words[i / 4] |= ptx::e4m3_pair(scaled(i), scaled(i + 1)) << i % 4 * 8;
    }
    const uint32_t poisoned = quantizer.poisoned_byte() * 0x01010101U;
    return scale.finite ? uint4{words[0], words[1], words[2], words[3]}
                        : uint4{poisoned, poisoned, poisoned, poisoned};
  }

  // For a quantised combine. As in `LaneSum`, the intrinsics keep each operation as it is written.

  /// Of E4M3 codes, without their scale.
  FERRY_WORK void decode(const Vector& codes) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      ptx::e4m3_values(static_cast<uint16_t>(codes.words[i / 4] >> i % 4 * 8), values_[i], values_[i + 1]);
    }
  }

  FERRY_WORK void add(const LaneChannels& other, float weight) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = __fmaf_rn(weight, other.values_[i], values_[i]);
  }

  FERRY_WORK void round(Type type) {
    if (type == Type::kBFloat16) unpack<Type::kBFloat16>(pack<Type::kBFloat16>());
    if (type == Type::kFloat16) unpack<Type::kFloat16>(pack<Type::kFloat16>());
  }

  /// To any row, in which `left` channels remain.
  FERRY_WORK void store(std::byte* to, int32_t left, Type type) const {
    if (type == Type::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < left) reinterpret_cast<float*>(to)[i] = values_[i];
      }
      return;
    }
    const Packed packed = type == Type::kBFloat16 ? pack<Type::kBFloat16>() : pack<Type::kFloat16>();
    store_words(to, left * 2, packed.words);
  }

 private:
  template <Type kType>
  FERRY_WORK Packed pack() const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) packed.words[i / 2] = Word<kType>::pack(values_[i], values_[i + 1]);
    return packed;
  }

  template <Type kType>
  FERRY_WORK void unpack(const Packed& packed) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values_[i] = Word<kType>::element(packed.words[i / 2], i % 2);
  }

  float values_[kCount];
};

FERRY_WORK void store_codes(std::byte* to, uint4 codes, int32_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(to);
  if (bytes == 16 && address % 16 == 0) {
    ptx::store_whole(reinterpret_cast<uint4*>(to), codes);
  } else if (bytes == 8 && address % 8 == 0) {
    ptx::store_whole(reinterpret_cast<uint2*>(to), uint2{codes.x, codes.y});
  } else {
    FERRY_ROLLED
    for (int32_t i = 0; i < bytes; ++i) {
      to[i] = std::byte(codes.x);
      codes = {__funnelshift_r(codes.x, codes.y, 8), __funnelshift_r(codes.y, codes.z, 8),
               __funnelshift_r(codes.z, codes.w, 8), codes.w >> 8};
    }
  }
}

/// Collective: quantises a range of `row` into each lane's destination. A row has `scale_bytes`, which may
/// end in the scales of blocks beyond it. For `aligned`, see `DispatchCall`. `kAhead` loads a unit while it
/// encodes the one before, which pays in a long range.
template <bool kAhead = false>
FERRY_WORK void quantize_row(const Quantizer& quantizer, const std::byte* row, Part::Range range,
                             int32_t scale_bytes, const Destination& mine, bool aligned) {
  constexpr int kCount = LaneChannels::kCount;
  const uint32_t destinations = CudaWarp::ballot(mine.data != nullptr);
  const float global = quantizer.global();
  const bool packed = aligned && quantizer.type != Type::kFloat32;
  const auto fetch = [&](int32_t base) {
    const int32_t column = base + CudaWarp::lane() * kCount;
    return LaneChannels::fetch(row + column * 2, packed && column < range.end);
  };
  LaneChannels::Packed next = kAhead ? fetch(range.begin) : LaneChannels::Packed{};
  FERRY_ROLLED
  for (int32_t base = range.begin; base < range.end; base += Quantizer::kUnit) {
    const int32_t column = base + CudaWarp::lane() * kCount;
    const int32_t left = max(0, min(quantizer.columns - column, int32_t{kCount}));
    LaneChannels channels;
    if (packed) {
      channels.unpack(kAhead ? next : fetch(base), quantizer.type);
      if (kAhead) next = fetch(base + Quantizer::kUnit);
    } else {
      channels.load(row + column * quantizer.element_bytes(), left, quantizer.type);
    }
    const BlockScale scale =
        quantizer.scale_for(channels.largest_of_block(quantizer.block() / kCount), global);
    const uint4 codes = channels.encode(quantizer, scale);
    const int32_t scale_at = (column >> quantizer.block_shift()) * quantizer.scale_bytes();
    const bool writes_scale = (column & (quantizer.block() - 1)) == 0 && scale_at < scale_bytes;

    FERRY_ROLLED
    for (uint32_t rest = destinations; rest != 0; rest &= rest - 1) {
      const Destination to = CudaWarp::shuffle(mine, lowest_bit(rest));
      if (!aligned || quantizer.four_bits()) {
        store_codes(to.data + quantizer.data_bytes(column), codes, quantizer.data_bytes(left));
      } else if (left > 0) {
        ptx::store_whole(at_offset<uint4>(to.data, column), codes);
      }
      std::byte* stored = to.scales + ScaleMap::within(scale_at, to.word_stride);
      if (writes_scale && quantizer.byte_scales) *stored = std::byte(scale.stored);
      if (writes_scale && !quantizer.byte_scales) *reinterpret_cast<uint32_t*>(stored) = scale.stored;
    }
  }
}

}  // namespace ferry
