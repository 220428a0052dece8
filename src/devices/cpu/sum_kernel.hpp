// The loop behind `SumRows`, on the compiler's vector types. Each instruction set's source includes it
// under its own compiler flags, so nothing here may have external linkage.
#pragma once

#include "devices/cpu/sum.hpp"

namespace ferry {
namespace {

template <class T, int kCount>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from an alias.
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <int kCount>
struct Vectors {
  static constexpr int kWidth = kCount;
  using Floats = typename VectorOf<float, kCount>::type;
  using Words = typename VectorOf<uint32_t, kCount>::type;
  using Halves = typename VectorOf<uint16_t, kCount>::type;
};

/// An `Isa` adds `fma`, `widen`, `from_half` and `to_half` to `Vectors`. A GPU turns every NaN into all ones
/// but the sign, so stores here do too.
template <class Isa, Type kType>
struct Format {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using Halves = typename Isa::Halves;
  static constexpr int64_t kBytes = Isa::kWidth * (kType == Type::kFloat32 ? 4 : 2);

  static Words canonical(Floats value, Words bits, uint32_t nan) {
    return (reinterpret_cast<Words>(value) & 0x7fffffffU) > 0x7f800000U ? Words{} + nan : bits;
  }

  static Words to_bfloat(Floats value) {
    const auto bits = reinterpret_cast<Words>(value);
    return canonical(value, (bits + 0x7fffU + (bits >> 16 & 1U)) & 0xffff0000U, 0x7fff0000U);
  }

  static Floats round(Floats value) {
    if constexpr (kType == Type::kBFloat16) return reinterpret_cast<Floats>(to_bfloat(value));
    if constexpr (kType == Type::kFloat16) return Isa::from_half(Isa::to_half(value));
    return value;
  }

  static Floats load(const std::byte* from, int64_t bytes) {
    if constexpr (kType == Type::kFloat32) {
      Floats value{};
      __builtin_memcpy(&value, from, bytes);
      return value;
    } else {
      Halves halves{};
      __builtin_memcpy(&halves, from, bytes);
      if constexpr (kType == Type::kFloat16) return Isa::from_half(halves);
      return reinterpret_cast<Floats>(Isa::widen(halves) << 16);
    }
  }

  static void store(std::byte* to, Floats value, int64_t bytes) {
    const Words bits = canonical(value, reinterpret_cast<Words>(value), 0x7fffffffU);
    if constexpr (kType == Type::kFloat32) {
      __builtin_memcpy(to, &bits, bytes);
    } else {
      const Halves halves = kType == Type::kFloat16 ? Isa::to_half(reinterpret_cast<Floats>(bits))
                                                    : __builtin_convertvector(to_bfloat(value) >> 16, Halves);
      __builtin_memcpy(to, &halves, bytes);
    }
  }
};

/// Sums `kCount` vectors of each term, from `offset` on, each of `bytes`.
template <class Isa, Type kType, int kCount>
[[gnu::always_inline]] inline void sum_vectors(const Term* term, const Term* end, std::byte* output,
                                               int64_t offset, int64_t bytes) {
  using Row = Format<Isa, kType>;
  using Floats = typename Isa::Floats;
  const auto accumulate = [&](Floats* sums, const Term& one) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      sums[i] = Isa::fma(one.weight, Row::load(one.row + offset + i * bytes, bytes), sums[i]);
    }
  };
  Floats totals[kCount] = {};
  while (term != end) {
    const int32_t group = term->group;
    const bool alone = term + 1 == end || term[1].group != group;
    if (alone && term->weight == 1) {
      accumulate(totals, *term++);
      continue;
    }
    Floats sums[kCount] = {};
    while (term != end && term->group == group) accumulate(sums, *term++);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) totals[i] += Row::round(sums[i]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) Row::store(output + offset + i * bytes, totals[i], bytes);
}

template <class Isa, Type kType>
void sum_typed(const Term* begin, const Term* end, std::byte* output, int64_t bytes) {
  constexpr int64_t kStep = Format<Isa, kType>::kBytes;
  int64_t offset = 0;
  for (; offset + 4 * kStep <= bytes; offset += 4 * kStep) {
    sum_vectors<Isa, kType, 4>(begin, end, output, offset, kStep);
  }
  for (; offset < bytes; offset += kStep) {
    sum_vectors<Isa, kType, 1>(begin, end, output, offset, bytes - offset < kStep ? bytes - offset : kStep);
  }
}

template <class Isa>
void sum_rows(Type type, const Term* begin, const Term* end, std::byte* output, int64_t bytes) {
  if (type == Type::kBFloat16) return sum_typed<Isa, Type::kBFloat16>(begin, end, output, bytes);
  if (type == Type::kFloat16) return sum_typed<Isa, Type::kFloat16>(begin, end, output, bytes);
  sum_typed<Isa, Type::kFloat32>(begin, end, output, bytes);
}

}  // namespace
}  // namespace ferry
