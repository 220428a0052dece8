#include "backend/cpu/quantize.hpp"

#include <array>

namespace ferry {
namespace {

// The loops go over a whole unit with no branch, so that the compiler can use vectors.
constexpr int32_t kUnit = Quantizer::kUnit;
using Values = std::array<float, kUnit>;
using Codes = std::array<uint8_t, kUnit>;

float from_half(uint32_t half) {
  const float size = float_of((half & 0x7fff) << 13) * 0x1p112F;
  return float_of(bits_of(size) | (size >= 0x1p16F ? kInfinityBits : 0) | half >> 15 << 31);
}

Values load(Type type, const std::byte* from, int32_t count) {
  Values values{};
  if (type == Type::kFloat32) {
    std::memcpy(values.data(), from, count * sizeof(float));
    return values;
  }
  std::array<uint16_t, kUnit> halves{};
  std::memcpy(halves.data(), from, count * sizeof(uint16_t));
  if (type == Type::kBFloat16) {
    for (int32_t i = 0; i < kUnit; ++i) values[i] = float_of(uint32_t{halves[i]} << 16);
  } else {
    for (int32_t i = 0; i < kUnit; ++i) values[i] = from_half(halves[i]);
  }
  return values;
}

template <class Format>
void encode(const float* values, int32_t count, float multiplier, uint8_t* codes) {
  for (int32_t i = 0; i < count; ++i) codes[i] = static_cast<uint8_t>(Format::encode(values[i] * multiplier));
}

/// Returns the scale.
uint32_t quantize_block(const Quantizer& quantizer, float global, const float* values, uint8_t* codes) {
  const int32_t count = quantizer.block();
  int32_t largest = 0;
  for (int32_t i = 0; i < count; ++i) {
    largest = max(largest, static_cast<int32_t>(bits_of(values[i]) & kMagnitudeBits));
  }
  const BlockScale scale = quantizer.scale_for(largest, global);
  if (!scale.finite) {
    std::memset(codes, static_cast<int>(quantizer.poisoned_byte()), count);
  } else if (quantizer.four_bits()) {
    encode<E2M1>(values, count, scale.multiplier, codes);
  } else {
    encode<E4M3>(values, count, scale.multiplier, codes);
  }
  return scale.stored;
}

void quantize_row(const Quantizer& quantizer, const std::byte* row, Part::Range range, std::byte* data,
                  std::byte* scales, int32_t scale_bytes) {
  const float global = quantizer.global();
  for (int32_t base = range.begin; base < range.end; base += kUnit) {
    const int32_t count = min(kUnit, range.end - base);
    const Values values = load(quantizer.type, row + int64_t{base} * quantizer.element_bytes(), count);
    Codes codes{};
    for (int32_t first = 0; first < kUnit; first += quantizer.block()) {
      const int32_t at = (base + first) / quantizer.block() * quantizer.scale_bytes();
      if (at >= scale_bytes) break;
      const uint32_t scale = quantize_block(quantizer, global, &values[first], &codes[first]);
      std::memcpy(scales + at, &scale, quantizer.scale_bytes());
    }
    if (quantizer.four_bits()) {
      for (size_t i = 0; i < kUnit / 2; ++i) codes[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    std::memcpy(data + quantizer.data_bytes(base), codes.data(), quantizer.data_bytes(count));
  }
}

#if defined(__x86_64__)
// All that these two call is inlined into them, and so compiled for their instruction sets.
template <class... Arguments>
[[gnu::target("avx2"), gnu::flatten]] void quantize_row_avx2(Arguments... arguments) {
  quantize_row(arguments...);
}

template <class... Arguments>
[[gnu::target("avx512bw"), gnu::flatten]] void quantize_row_avx512(Arguments... arguments) {
  quantize_row(arguments...);
}
#endif

}  // namespace

QuantizeRow choose_quantize_row([[maybe_unused]] CpuIsa widest) {
#if defined(__x86_64__)
  if (widest >= CpuIsa::kAvx512 && __builtin_cpu_supports("avx512bw")) return quantize_row_avx512;
  if (widest >= CpuIsa::kAvx2 && __builtin_cpu_supports("avx2")) return quantize_row_avx2;
#endif
  return quantize_row;
}

}  // namespace ferry
