#include <immintrin.h>

#include "backend/cpu/sum_kernel.hpp"

namespace ferry {
namespace {

struct Avx2 : Vectors<8> {
  static Floats fma(float weight, Floats value, Floats sum) {
    return _mm256_fmadd_ps(_mm256_set1_ps(weight), value, sum);
  }
  static Floats from_half(HalfFloats halves) { return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves)); }
  static HalfFloats to_half(Floats value) {
    return reinterpret_cast<HalfFloats>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

void sum_rows_avx2(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes) {
  sum_rows<Avx2>(type, begin, end, output, bytes);
}

}  // namespace ferry
