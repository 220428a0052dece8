// The loop behind `SumRows`, on the compiler's vector types. Each instruction set's source includes it
// under its own compiler flags, so nothing here may have external linkage.
#pragma once

#include "backend/cpu/sum.hpp"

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
  using HalfFloats = typename VectorOf<uint16_t, kCount>::type;
};

/// An `Isa` adds `fma`, `from_half` and `to_half` to `Vectors`. A GPU turns every NaN into all ones but the
/// sign, so stores here do too.
template <class Isa, Type kType>
struct Format {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  using HalfFloats = typename Isa::HalfFloats;
  /// The vectors that one piece of a row makes. In BF16 they hold its even and its odd values, so that no
  /// value changes its lane.
  static constexpr int kParts = kType == Type::kBFloat16 ? 2 : 1;
  static constexpr int64_t kBytes = kType == Type::kFloat16 ? sizeof(HalfFloats) : sizeof(Words);

  static Words canonical(Floats value, Words bits) {
    // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
    return value == value ? bits : Words{} + 0x7fffffffU;
  }

  /// In the upper half of each word.
  static Words to_bfloat(Floats value) {
    const auto bits = reinterpret_cast<Words>(value);
    return canonical(value, bits + 0x7fffU + (bits >> 16 & 1U)) & 0xffff0000U;
  }

  static Floats round(Floats value) {
    if constexpr (kType == Type::kBFloat16) return reinterpret_cast<Floats>(to_bfloat(value));
    if constexpr (kType == Type::kFloat16) return Isa::from_half(Isa::to_half(value));
    return value;
  }

  static Floats load(const std::byte* from, int64_t bytes, int part) {
    if constexpr (kType == Type::kFloat16) {
      HalfFloats half_floats{};
      __builtin_memcpy(&half_floats, from, bytes);
      return Isa::from_half(half_floats);
    } else {
      Words words{};
      __builtin_memcpy(&words, from, bytes);
      if constexpr (kType == Type::kBFloat16) words = part == 0 ? words << 16 : words & 0xffff0000U;
      return reinterpret_cast<Floats>(words);
    }
  }

  static auto pack(const Floats* parts) {
    if constexpr (kType == Type::kBFloat16) {
      return to_bfloat(parts[0]) >> 16 | to_bfloat(parts[1]);
    } else if constexpr (kType == Type::kFloat16) {
      return Isa::to_half(reinterpret_cast<Floats>(canonical(*parts, reinterpret_cast<Words>(*parts))));
    } else {
      return canonical(*parts, reinterpret_cast<Words>(*parts));
    }
  }
};

/// Sums `kPieces` pieces of each operand, from `offset` on, each of `bytes`.
template <class Isa, Type kType, int kPieces>
[[gnu::always_inline]] inline void sum_pieces(const Operand* operand, const Operand* end, std::byte* output,
                                              int64_t offset, int64_t bytes) {
  using Row = Format<Isa, kType>;
  using Floats = typename Isa::Floats;
  constexpr int kCount = kPieces * Row::kParts;
  const auto accumulate = [&](Floats* sums, const Operand& one) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      const Floats values = Row::load(one.row + offset + i / Row::kParts * bytes, bytes, i % Row::kParts);
      sums[i] = Isa::fma(one.weight, values, sums[i]);
    }
  };
  Floats totals[kCount] = {};
  while (operand != end) {
    const int32_t group = operand->group;
    const bool alone = operand + 1 == end || operand[1].group != group;
    if (alone && operand->weight == 1) {
      accumulate(totals, *operand++);
      continue;
    }
    Floats sums[kCount] = {};
    while (operand != end && operand->group == group) accumulate(sums, *operand++);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) totals[i] += Row::round(sums[i]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kPieces; ++i) {
    const auto piece = Row::pack(totals + i * Row::kParts);
    __builtin_memcpy(output + offset + i * bytes, &piece, bytes);
  }
}

template <class Isa, Type kType>
void sum_typed(const Operand* begin, const Operand* end, std::byte* output, int64_t bytes) {
  constexpr int64_t kStep = Format<Isa, kType>::kBytes;
  constexpr int kPieces = 4 / Format<Isa, kType>::kParts;
  int64_t offset = 0;
  for (; offset + kPieces * kStep <= bytes; offset += kPieces * kStep) {
    sum_pieces<Isa, kType, kPieces>(begin, end, output, offset, kStep);
  }
  for (; offset < bytes; offset += kStep) {
    sum_pieces<Isa, kType, 1>(begin, end, output, offset, bytes - offset < kStep ? bytes - offset : kStep);
  }
}

template <class Isa>
void sum_rows(Type type, const Operand* begin, const Operand* end, std::byte* output, int64_t bytes) {
  if (type == Type::kBFloat16) return sum_typed<Isa, Type::kBFloat16>(begin, end, output, bytes);
  if (type == Type::kFloat16) return sum_typed<Isa, Type::kFloat16>(begin, end, output, bytes);
  sum_typed<Isa, Type::kFloat32>(begin, end, output, bytes);
}

}  // namespace
}  // namespace ferry
