// The `Reducer` of a simulated warp. It collects the lanes' operands, for lane 0 to sum.
#pragma once

#include <cmath>

#include <gtest/gtest.h>

#include "backend/cpu/row_operations.hpp"

namespace ferry::test {

template <class Warp>
class SimulatedReducer {
 public:
  static constexpr Quantizes kQuantizes = CpuReducer::kQuantizes;

  SimulatedReducer(Warp& warp, const CombineCall& call, SumRows sum_rows = sum_rows_portable)
      : warp_(warp), reducer_(call, sum_rows, choose_quantize_row(CpuIsa::kPortable)), narrow_(call.narrow) {}

  template <Sum kSum, class OperandOf>
  void reduce(int32_t count, OperandOf operand_of, std::byte* output, Part part) {
    EXPECT_TRUE(!narrow_ || count <= 32) << count;
    std::vector<Operand> operands;
    for (int32_t base = 0; base < count; base += Warp::kLanes) {
      const Operand mine = base + warp_.lane() < count ? operand_of(base + warp_.lane()) : Operand{};
      // A GPU drops the cache lines of a row in a ring.
      EXPECT_TRUE(!mine.in_ring ||
                  (mine.row != nullptr && reinterpret_cast<uintptr_t>(mine.row) % kLineBytes == 0));
      for (int lane = 0; lane < min(Warp::kLanes, count - base); ++lane) {
        operands.push_back(warp_.shuffle(mine, lane));
      }
    }
    if (warp_.lane() != 0) return;
    reducer_.reduce<kSum>(
        count, [&](int32_t i) { return operands[i]; }, output, part);
  }

  void sum_partials(const PartialOperand& mine, Part part) {
    std::vector<Operand> operands;
    for (uint32_t lanes = warp_.ballot(mine.row != nullptr); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      operands.push_back({warp_.shuffle(mine.row, lane), warp_.shuffle(mine.weight, lane)});
      std::byte* output = warp_.shuffle(mine.last ? mine.output : nullptr, lane);
      if (output == nullptr) continue;
      if (warp_.lane() == 0) {
        reducer_.reduce<Sum::kPartial>(
            static_cast<int32_t>(operands.size()), [&](int32_t i) { return operands[i]; }, output, part);
      }
      operands.clear();
    }
    EXPECT_TRUE(operands.empty());
  }
  static void flush() {}

  template <class OperandOf>
  void write_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* pieces, Part part,
                    uint32_t tag) {
    if (warp.lane() == 0) reducer_.write_tagged(warp, count, operand_of, pieces, part, tag);
  }

  /// Lane 0 tries the whole sum, and all lanes wait for the operand that it missed.
  template <class OperandOf, class Wait>
  bool sum_tagged(Warp& warp, int32_t count, OperandOf operand_of, std::byte* output, Part part, uint32_t tag,
                  Wait wait) {
    EXPECT_LE(count, 32);
    if constexpr (Warp::kLanes == 1) {
      return reducer_.sum_tagged(warp, count, operand_of, output, part, tag, wait);
    }
    const Operand mine = warp.lane() < count ? operand_of(warp.lane()) : Operand{};
    std::vector<Operand> operands;
    operands.reserve(count);
    for (int lane = 0; lane < count; ++lane) operands.push_back(warp.shuffle(mine, lane));
    for (;;) {
      int32_t missing = -1;
      const auto note_missing = [&](int32_t i) {
        missing = i;
        return false;
      };
      if (warp.lane() == 0) {
        reducer_.sum_tagged(
            warp, count, [&](int32_t i) { return operands[i]; }, output, part, tag, note_missing);
      }
      missing = warp.shuffle(missing, 0);
      if (missing < 0) return true;
      if (!wait(missing)) return false;
    }
  }

 private:
  Warp& warp_;
  CpuReducer reducer_;
  bool narrow_;
};

/// The fast path's sum of one vector, for BF16 alone.
class VectorSum {
 public:
  using Words = uint32_t[4];

  void add(const Words& words, float weight) {
    for (int i = 0; i < 8; ++i) {
      sums_[i] = std::fma(weight, float_of(words[i / 2] >> i % 2 * 16 << 16), sums_[i]);
    }
  }
  void add_rounded(const VectorSum& group) {
    for (int i = 0; i < 8; ++i) sums_[i] += float_of(rounded(group.sums_[i]) << 16);
  }
  void round_into(Words& words) const {
    for (int i = 0; i < 4; ++i) words[i] = rounded(sums_[2 * i]) | rounded(sums_[2 * i + 1]) << 16;
  }

 private:
  static uint32_t rounded(float value) {
    return std::isnan(value) ? 0x7fff : (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
  }

  float sums_[8] = {};
};

}  // namespace ferry::test
