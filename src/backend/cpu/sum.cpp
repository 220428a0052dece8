#include <bit>
#include <cmath>

#include "backend/cpu/sum_kernel.hpp"

namespace ferry {
namespace {

float half_to_float(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16;
  const uint32_t shifted = (half & 0x7fffU) << 13;
  if ((half & 0x7c00U) == 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | shifted);
  // The product moves the exponent to FP32's bias, and normalises a subnormal.
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F));
}

uint16_t float_to_half(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000U;
  const float size = std::fabs(value);
  const auto bits = std::bit_cast<uint32_t>(size);
  uint32_t half = 0x7fffU;
  if (size < 0x1p-14F) {
    half = static_cast<uint32_t>(std::nearbyint(size * 0x1p24F));
  } else if (size < 65520.0F) {
    half = (bits - (112U << 23) + 0xfffU + (bits >> 13 & 1U)) >> 13;
  } else if (!std::isnan(size)) {
    half = 0x7c00U;
  }
  return static_cast<uint16_t>(sign | half);
}

struct Portable : Vectors<4> {
  static Floats fma(float weight, Floats value, Floats sum) {
    for (int i = 0; i < kWidth; ++i) sum[i] = std::fma(weight, value[i], sum[i]);
    return sum;
  }
  static Floats from_half(HalfFloats halves) {
    Floats value{};
    for (int i = 0; i < kWidth; ++i) value[i] = half_to_float(halves[i]);
    return value;
  }
  static HalfFloats to_half(Floats value) {
    HalfFloats halves{};
    for (int i = 0; i < kWidth; ++i) halves[i] = float_to_half(value[i]);
    return halves;
  }
};

}  // namespace

void sum_rows_portable(Type type, const Operand* begin, const Operand* end, std::byte* output,
                       int64_t bytes) {
  sum_rows<Portable>(type, begin, end, output, bytes);
}

SumRows choose_sum_rows([[maybe_unused]] CpuIsa widest) {
#if defined(__x86_64__)
  if (widest >= CpuIsa::kAvx512 && __builtin_cpu_supports("avx512f")) return sum_rows_avx512;
  // Every processor with these two has F16C as well.
  if (widest >= CpuIsa::kAvx2 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return sum_rows_avx2;
  }
#endif
  return sum_rows_portable;
}

}  // namespace ferry
