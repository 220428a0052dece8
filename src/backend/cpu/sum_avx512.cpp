#include <immintrin.h>

#include "backend/cpu/sum_kernel.hpp"

namespace ferry {
namespace {

// The unmasked conversions start from an undefined vector, which GCC 12 warns of.
struct Avx512 : Vectors<16> {
  static constexpr __mmask16 kAll = 0xffff;

  static Floats fma(float weight, Floats value, Floats sum) {
    return _mm512_fmadd_ps(_mm512_set1_ps(weight), value, sum);
  }
  static Floats from_half(HalfFloats halves) {
    return _mm512_maskz_cvtph_ps(kAll, reinterpret_cast<__m256i>(halves));
  }
  static HalfFloats to_half(Floats value) {
    return reinterpret_cast<HalfFloats>(_mm512_maskz_cvtps_ph(kAll, value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void sum_rows_avx512(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes) {
  sum_rows<Avx512>(type, begin, end, output, bytes);
}

}  // namespace ferry
