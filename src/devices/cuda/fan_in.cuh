// The fan-in mover: reads several rows, sums them in FP32, and writes one.
//
// Each lane holds one term. The bulk copy engine streams the terms through the warp's stages, a piece
// of each in turn, while the lanes sum the pieces that have landed and store from registers. Sums of
// misaligned rows, or of more terms than lanes, load straight into registers instead.
#pragma once

#include "devices/cuda/geometry.hpp"
#include "devices/cuda/sums.cuh"
#include "devices/cuda/warp_team.cuh"

namespace ferry {

template <Type kType>
class WarpFanIn {
 public:
  FERRY_WORK WarpFanIn(const CombineCall& call, const FanInGeometry& geometry, std::byte* shared)
      : row_bytes_(static_cast<int32_t>(call.row_bytes)), stages_(geometry.stages), tune_(geometry.tune) {
    const int first = WarpTeam::warp() * stages_;
    pieces_ = ptx::shared_address(shared) + first * kPieceBytes;
    barriers_ = ptx::shared_address(shared) + kMoverWarps * stages_ * kPieceBytes + first * kBarrierBytes;
    if (WarpTeam::lane() < stages_) ptx::barrier_init(barriers_ + WarpTeam::lane() * kBarrierBytes);
    WarpTeam::sync();
  }

  template <class TermOf>
  FERRY_WORK void fan_in(int32_t count, TermOf term_of, std::byte* output, Sum sum) {
    const auto term_at = [&](int32_t base) {
      return base + WarpTeam::lane() < count ? term_of(base + WarpTeam::lane()) : Term{};
    };
    const Term first = term_at(0);
    const auto bits = reinterpret_cast<uintptr_t>(first.row) | reinterpret_cast<uintptr_t>(output) | row_bytes_;
    const uint32_t live = WarpTeam::ballot(first.row != nullptr);
    if (ptx::kHasBulkCopy && count <= kLanes && live != 0 && WarpTeam::ballot(bits % 16 != 0) == 0) {
      sum_in_bulk(first, live, output, sum);
    } else {
      sum_in_registers(
          count, [&](int32_t base) { return base == 0 ? first : term_at(base); }, output);
    }
  }

  /// The loads ended at their barriers; the proxy fence lets the release that follows cover them.
  static FERRY_WORK void settle() { ptx::fence_bulk_global(); }

 private:
  static constexpr int kLanes = WarpTeam::kLanes;
  static constexpr int kPieceBytes = FanInGeometry::kPieceBytes;
  static constexpr int kVectors = kPieceBytes / 16 / kLanes;

  /// A walk over the pieces of all terms: the terms of one offset, then those of the next.
  struct Cursor {
    uint32_t terms;  ///< The lanes whose piece at this offset is still to come.
    int32_t offset = 0;

    FERRY_WORK int lane() const { return lowest_bit(terms); }
    FERRY_WORK void advance(uint32_t live) {
      terms &= terms - 1;
      if (terms == 0) {
        terms = live;
        offset += kPieceBytes;
      }
    }
  };

  FERRY_WORK void sum_in_bulk(const Term& term, uint32_t live, std::byte* output, Sum sum) {
    const int lane = WarpTeam::lane();
    // Rounding a lone term of weight 1 changes nothing, so it joins the total directly.
    const uint32_t group = WarpTeam::match(term.row != nullptr ? term.group : Term::kUngrouped);
    const bool apart = term.row != nullptr && term.group != Term::kUngrouped && (group != 1U << lane || term.weight != 1);
    const uint32_t grouped = WarpTeam::ballot(apart);
    const uint32_t closing = WarpTeam::ballot(apart && group >> lane == 1);
    const bool copy = sum == Sum::kPartial && count_bits(live) == 1 && WarpTeam::ballot(term.weight != 1) == 0;
    const uint64_t load_policy = ptx::cache_policy(ptx::Keep(term.staged ? tune_.ring_load_keep : tune_.in_keep));
    const uint64_t store_policy = ptx::cache_policy(ptx::Keep(sum == Sum::kPartial ? tune_.ring_store_keep : tune_.out_keep));

    Cursor ahead{live};
    const auto load = [&](int stage) {
      if (lane == ahead.lane()) {
        const uint32_t bytes = lesser(kPieceBytes, row_bytes_ - ahead.offset);
        const uint32_t barrier = barriers_ + stage * kBarrierBytes;
        ptx::barrier_expect(barrier, bytes);
        ptx::bulk_load(pieces_ + stage * kPieceBytes, term.row + ahead.offset, bytes, barrier, load_policy);
      }
      ahead.advance(live);
    };
    // Extends the acquire of the terms' flags to the loads, and keeps them behind the last sum's reads.
    ptx::fence_bulk_global();
    ptx::fence_bulk_shared();
    WarpTeam::sync();
    for (int stage = 0; stage < stages_ && ahead.offset < row_bytes_; ++stage) load(stage);

    Sums<kType, kVectors * 4> sums;
    int stage = 0;
    for (Cursor at{live}; at.offset < row_bytes_; at.advance(live)) {
      const uint32_t bit = 1U << at.lane();
      const float weight = WarpTeam::shuffle(term.weight, at.lane());
      ptx::barrier_wait(barriers_ + stage * kBarrierBytes, parities_ >> stage & 1);
      parities_ ^= 1U << stage;
      uint32_t words[kVectors * 4];
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const uint4 vector = ptx::load_shared(pieces_ + stage * kPieceBytes + (i * kLanes + lane) * 16);
        memcpy(words + i * 4, &vector, sizeof vector);
      }
      if (ahead.offset < row_bytes_) {
        // Every lane's reads of the stage come before the engine writes it again.
        if (tune_.shared_fence) ptx::fence_bulk_shared();
        WarpTeam::sync();
        load(stage);
      }
      stage = stage + 1 < stages_ ? stage + 1 : 0;

      if ((grouped & bit) != 0) {
        sums.add_to_group(words, weight);
        if ((closing & bit) != 0) sums.close_group();
      } else if (!copy) {
        sums.add_to_total(words, weight);
      }
      if (at.terms != bit) continue;
      if (!copy) sums.take_total(words);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const int32_t offset = at.offset + (i * kLanes + lane) * 16;
        const uint4 vector{words[i * 4], words[i * 4 + 1], words[i * 4 + 2], words[i * 4 + 3]};
        if (offset < row_bytes_) ptx::store(output + offset, vector, store_policy);
      }
    }
    if (tune_.discard) discard_staged(term);
  }

  /// A partial that has been summed is dead. Dropping it from L2 spares the write to device memory.
  FERRY_WORK void discard_staged(const Term& term) const {
    uint32_t staged = WarpTeam::ballot(term.staged);
    if (staged != 0) ptx::fence_bulk_global();
    for (; staged != 0; staged &= staged - 1) {
      const std::byte* row = WarpTeam::shuffle(term.row, lowest_bit(staged));
      for (int32_t end = (WarpTeam::lane() + 1) * kLineBytes; end <= row_bytes_; end += kLanes * kLineBytes) {
        ptx::discard_line(row + end - kLineBytes);
      }
    }
  }

  /// A lane takes 32 adjacent bytes, with the widest accesses that their address allows.
  template <class TermAt>
  FERRY_WORK void sum_in_registers(int32_t count, TermAt term_at, std::byte* output) const {
    constexpr int kWords = 8;
    for (int32_t begin = 0; begin < row_bytes_; begin += kLanes * kWords * 4) {
      const int32_t offset = begin + WarpTeam::lane() * kWords * 4;
      const int32_t bytes = row_bytes_ - offset;
      Sums<kType, kWords> sums;
      uint32_t words[kWords];
      int32_t open = Term::kUngrouped;
      for (int32_t base = 0; base < count; base += kLanes) {
        const Term mine = term_at(base);
        for (uint32_t live = WarpTeam::ballot(mine.row != nullptr); live != 0; live &= live - 1) {
          const int32_t group = WarpTeam::shuffle(mine.group, lowest_bit(live));
          const float weight = WarpTeam::shuffle(mine.weight, lowest_bit(live));
          load_words(WarpTeam::shuffle(mine.row, lowest_bit(live)) + offset, bytes, words);
          if (open != group && open != Term::kUngrouped) sums.close_group();
          open = group;
          if (group == Term::kUngrouped) {
            sums.add_to_total(words, weight);
          } else {
            sums.add_to_group(words, weight);
          }
        }
      }
      if (open != Term::kUngrouped) sums.close_group();
      sums.take_total(words);
      store_words(output + offset, bytes, words);
    }
  }

  template <int kWords>
  static FERRY_WORK void load_words(const std::byte* from, int32_t bytes, uint32_t (&words)[kWords]) {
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
  static FERRY_WORK void store_words(std::byte* to, int32_t bytes, const uint32_t (&words)[kWords]) {
    if (reinterpret_cast<uintptr_t>(to) % 16 == 0 && bytes >= kWords * 4) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kWords * 2; ++i) {
      if (i * 2 < bytes) reinterpret_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
    }
  }

  const int32_t row_bytes_;
  const int32_t stages_;
  const Tune& tune_;
  uint32_t pieces_;
  uint32_t barriers_;
  uint32_t parities_ = 0;  ///< Of each stage's next phase.
};

}  // namespace ferry
