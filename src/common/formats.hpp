// The low-precision formats, and where their scales go. All arithmetic is FP32 and rounds to nearest, so
// every device gives the same bits.
#pragma once

#include "common/portable.hpp"
#include "ferry/types.hpp"

namespace ferry {

FERRY_SHARED uint32_t bits_of(float value) { return bits_as<uint32_t>(value); }
FERRY_SHARED float float_of(uint32_t bits) { return bits_as<float>(bits); }

inline constexpr uint32_t kMagnitudeBits = 0x7fffffff;
inline constexpr uint32_t kInfinityBits = 0x7f800000;

/// A float of `kBits` bits with no infinity. Encoding saturates, and ties go to even.
template <int kBits, int kFraction, int kBias, int kMax>
struct SmallFloat {
  static constexpr float kLargest = kMax;

  /// Rounds by adding a magic number whose last place is the step between the codes around the value. The
  /// sum's low bits then count the steps. The product is exact, so fusing it changes nothing.
  static FERRY_SHARED uint32_t encode(float value) {
    const uint32_t size = min(bits_of(value) & kMagnitudeBits, bits_of(kLargest));
    const uint32_t binade = max(size & kInfinityBits, bits_of(kMinNormal));
    const uint32_t sum = bits_of(float_of(binade) * (1 << kShift) + float_of(size));
    const uint32_t code = sum + ((binade - bits_of(kMinNormal)) >> kShift);
    return (code & (kSignBit - 1)) | (bits_of(value) >> (32 - kBits) & kSignBit);
  }

  /// Of a code without a sign.
  static FERRY_SHARED float decode(uint32_t code) {
    return code >> kFraction == 0 ? float_of(bits_of(kMagic) + code) - kMagic
                                  : float_of((code + kRebias) << kShift);
  }

  static FERRY_SHARED float decode_signed(uint32_t code) {
    return float_of(bits_of(decode(code & (kSignBit - 1))) | (code & kSignBit) << (32 - kBits));
  }

 private:
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kSignBit = 1U << (kBits - 1);
  static constexpr uint32_t kRebias = (127 - kBias) << kFraction;
  static constexpr float kMinNormal = 1.0F / (1 << (kBias - 1));
  /// The magic number whose last place is the step between subnormals.
  static constexpr float kMagic = 1 << (kShift + 1 - kBias);
};

using E4M3 = SmallFloat<8, 3, 7, 448>;
using E2M1 = SmallFloat<4, 1, 1, 6>;
inline constexpr uint32_t kE4M3Nan = 0x7f;

struct BlockScale {
  uint32_t stored;  ///< A byte, or the bits of an FP32.
  float multiplier;
  bool finite = true;
};

struct Quantizer {
  /// No block and no word of scales straddles a multiple of this many channels.
  static constexpr int32_t kUnit = 512;

  Quantize format = Quantize::kNone;
  Type type = Type::kBFloat16;  ///< Of the input.
  int32_t columns = 0;
  bool byte_scales = false;
  const float* global_scale = nullptr;

  FERRY_SHARED bool active() const { return format != Quantize::kNone; }
  FERRY_SHARED bool four_bits() const { return format >= Quantize::kNvFp4; }
  FERRY_SHARED int32_t block_shift() const {
    if (format == Quantize::kMxFp8) return 5;
    return four_bits() ? 4 : 7;
  }
  FERRY_SHARED int32_t block() const { return 1 << block_shift(); }
  FERRY_SHARED int32_t element_bytes() const { return type == Type::kFloat32 ? 4 : 2; }
  FERRY_SHARED int32_t scale_bytes() const { return byte_scales ? 1 : 4; }
  /// The bytes that this many quantised channels take.
  FERRY_SHARED int32_t data_bytes(int32_t channels) const {
    return four_bits() ? (channels + 1) / 2 : channels;
  }
  FERRY_SHARED float global() const { return global_scale != nullptr ? *global_scale : 1.0F; }

  /// A word of scales that are all 1, for padding rows.
  FERRY_SHARED uint32_t ones() const {
    if (format == Quantize::kNvFp4) return 0x38383838;
    return byte_scales ? 0x7f7f7f7f : bits_of(1.0F);
  }
  /// Every data byte of a block that holds an infinity or a NaN. Its scale is NaN.
  FERRY_SHARED uint32_t poisoned_byte() const { return four_bits() ? 0 : kE4M3Nan; }

  /// `largest` is the greatest of a block's magnitudes, as bits. Compared as bits, NaN is above infinity.
  FERRY_SHARED BlockScale scale_for(uint32_t largest, float global_factor) const {
    if (largest >= kInfinityBits) {
      if (format == Quantize::kNvFp4) return {kE4M3Nan, 0, false};
      return {byte_scales ? 0xff : kMagnitudeBits, 0, false};
    }
    if (four_bits()) {
      const float wanted = global_factor * (float_of(largest) * (1 / E2M1::kLargest));
      if (format == Quantize::kNvFp4Pow2) {
        // The limits keep the multiplier normal and finite.
        const uint32_t exponent = min(exponent_above(bits_of(wanted) & kMagnitudeBits), 253U);
        return {exponent, min(global_factor * reciprocal_of(exponent), float_of(kInfinityBits - 1))};
      }
      const uint32_t code = E4M3::encode(wanted) & 0x7f;
      return {code, code == 0 ? 0 : global_factor / E4M3::decode(code)};
    }
    const float size = format == Quantize::kMxFp8 ? float_of(largest) : max(float_of(largest), 1e-4F);
    const uint32_t scale = bits_of(size * (1 / E4M3::kLargest));
    if (format == Quantize::kFp8) return {scale, E4M3::kLargest / size};
    const uint32_t exponent = exponent_above(scale);
    return {byte_scales ? exponent : exponent << 23, reciprocal_of(exponent)};
  }

  /// As E8M0: the least power of two that is no less.
  FERRY_SHARED static uint32_t exponent_above(uint32_t bits) { return (bits + 0x7fffff) >> 23; }
  FERRY_SHARED static float reciprocal_of(uint32_t exponent) { return float_of((254 - exponent) << 23); }
};

/// A sum as a quantised combine sends it: | a byte of E4M3 for each channel | an FP32 scale for each block |
/// Each of the two is padded to whole vectors of 16 bytes, the first with zeros. One vector holds the scales
/// of a unit.
struct QuantizedRecord {
  static constexpr int32_t kBlock = 128;
  static constexpr int32_t kUnitScaleBytes = Quantizer::kUnit / kBlock * 4;

  Type type;  ///< Of the rows.
  int32_t columns;

  FERRY_SHARED Quantizer quantizer() const { return {Quantize::kFp8, type, columns}; }
  /// Where the scale of a channel's block lies.
  FERRY_SHARED int32_t scale_offset(int32_t channel) const {
    return ((columns + 15) & -16) + channel / kBlock * 4;
  }
  FERRY_SHARED int32_t bytes() const {
    return scale_offset(0) + ceil_div(columns, int32_t{Quantizer::kUnit}) * kUnitScaleBytes;
  }
};

/// A `ScaleLayout` for one output. Byte b of a row's scales is at `offset_of(row) + within(b, word_stride)`.
struct ScaleMap {
  ScaleLayout layout = ScaleLayout::kRow;
  int32_t matrix_rows = 0;
  int64_t row_bytes = 0;
  int64_t word_stride = 4;
  int64_t matrix_bytes = 0;
  int64_t total_bytes = 0;

  static ScaleMap make(ScaleLayout layout, int64_t row_bytes, int64_t matrices, int64_t matrix_rows) {
    int64_t pitch = matrix_rows;
    int64_t word_stride = 4;
    if (layout == ScaleLayout::kTiled) {
      pitch = round_up(matrix_rows, 128);
      word_stride = 512;
    } else if (layout != ScaleLayout::kRow) {
      pitch = round_up(matrix_rows, 4);
      word_stride = 4 * pitch;
    }
    return {layout,
            static_cast<int32_t>(matrix_rows),
            row_bytes,
            word_stride,
            pitch * row_bytes,
            matrices * pitch * row_bytes};
  }

  FERRY_SHARED int64_t offset_of(int32_t row) const {
    if (layout == ScaleLayout::kRow) return row * row_bytes;
    const int32_t matrix = row / matrix_rows;
    const int64_t at = row - matrix * matrix_rows;
    if (layout != ScaleLayout::kTiled) return matrix * matrix_bytes + at * 4;
    return matrix * matrix_bytes + (at & ~127) * row_bytes + (at & 31) * 16 + (at >> 5 & 3) * 4;
  }
  FERRY_SHARED static int64_t within(int32_t byte, int64_t word_stride) {
    return (byte >> 2) * word_stride + (byte & 3);
  }
};

}  // namespace ferry
