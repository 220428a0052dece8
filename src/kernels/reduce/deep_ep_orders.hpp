// The orders of summation that give the bits of DeepEP's kernels. See summation.hpp for what an order
// provides.
#pragma once

#include "kernels/reduce/summation.hpp"

namespace ferry {

/// The index of a column's top-k entry, or -1 if the column names no expert.
FERRY_WORK int32_t entry_of_column(const TopkEntry* entries, int32_t count, int32_t column) {
  int32_t index = -1;
  FERRY_UNROLL
  for (int32_t i = 0; i < count; ++i) index = entries[i].column == column ? i : index;
  return index;
}

/// DeepEP 2's order: ranks go by the last column that each holds. Nodes are a level of the sum, in the same
/// order, for `Summation::kByColumn`, and are none for `Summation::kFlat`.
template <Summation kWhich>
class SumByLastColumn {
 public:
  static constexpr Summation kSummation = kWhich;

  template <class Operands>
  static FERRY_WORK int32_t count(const Operands& operands, const Token& token) {
    return kFlat ? operands.call().route.chosen_anywhere[token.index] : token.chosen;
  }

  template <class Operands, class Remote>
  static FERRY_WORK Awaited operand(const Operands& operands, const Token& token, int32_t position,
                                    Remote remote) {
    const Place place = place_of(operands, token.topk_entries, count(operands, token), position);
    Awaited awaited;
    if (!kFlat || place.entry < token.chosen) {
      awaited = operands.of_entry(token, place.entry);
    } else {
      const TopkEntry entry = token.topk_entries[place.entry];
      awaited = {{remote(entry), 1.0F, operands.call().route.shape.rank_of(entry.expert)}};
    }
    if (operands.call().terms != 0) awaited.operand.group = place.earlier_ranks;
    return awaited;
  }

 private:
  static constexpr bool kFlat = kWhich == Summation::kFlat;

  /// A token's top-k entries on one rank.
  struct Run {
    int32_t end;
    int32_t last_column;  ///< Of the last entry whose row was kept, or else of the first.
  };

  struct Place {
    int32_t entry;          ///< Its index among the token's top-k entries.
    int32_t earlier_ranks;  ///< Those that come before the entry's rank in the sum.
  };

  template <class Operands>
  static FERRY_WORK Run run_from(const Operands& operands, const TopkEntry* entries, int32_t count,
                                 int32_t first) {
    const auto& offsets = operands.row_offsets;
    const bool dropped =
        !kFlat && offsets.dropped(operands.call().route.shape.rank_of(entries[first].expert));
    Run run{first + 1, entries[first].column};
    FERRY_ROLLED
    for (; run.end < count && !offsets.first_on_rank(entries, run.end); ++run.end) {
      if (!dropped || offsets.kept(entries[run.end])) run.last_column = entries[run.end].column;
    }
    return run;
  }

  /// The top-k entry at `position` once the ranks are in the order of their last columns.
  template <class Operands>
  static FERRY_WORK Place place_of(const Operands& operands, const TopkEntry* entries, int32_t count,
                                   int32_t position) {
    FERRY_ROLLED
    for (int32_t first = 0;;) {
      const Run run = run_from(operands, entries, count, first);
      Place place{first + position, 0};
      FERRY_ROLLED
      for (int32_t other = 0; other < count;) {
        const Run theirs = run_from(operands, entries, count, other);
        if (theirs.last_column < run.last_column) {
          place.entry -= theirs.end - other;
          ++place.earlier_ranks;
        }
        other = theirs.end;
      }
      if ((place.entry >= first && place.entry < run.end) || run.end == count) return place;
      first = run.end;
    }
  }
};

/// The order of DeepEP's low-latency mode: every row travels, and the token's rank weights them, sums them by
/// column and rounds once.
struct SumOnce {
  static constexpr Summation kSummation = Summation::kOnce;

  template <class Operands>
  static FERRY_WORK int32_t count(const Operands& operands, const Token& /*token*/) {
    return operands.call().route.shape.num_topk;
  }

  template <class Operands, class Remote>
  static FERRY_WORK Awaited operand(const Operands& operands, const Token& token, int32_t column,
                                    Remote remote) {
    const CombineCall& call = operands.call();
    const Shape& shape = call.route.shape;
    const auto& offsets = operands.row_offsets;
    const int32_t count = call.route.chosen_anywhere[token.index];
    const float weight = operands.token_weight(token.index, column);
    const int32_t index = entry_of_column(token.topk_entries, count, column);
    // In the rank layout, a rank's one row stands at its last column.
    if (index < 0 ||
        !(shape.by_expert || index + 1 == count || offsets.first_on_rank(token.topk_entries, index + 1))) {
      return {};
    }
    const TopkEntry entry = token.topk_entries[index];
    const bool left_out = bits_of(weight) == CombineCall::TokenWeights::kLeftOut;
    const int32_t group = call.terms != 0 ? column : kOneGroup;
    if (index >= token.chosen) return {{left_out ? nullptr : remote(entry), weight, group}};
    if (!offsets.kept(entry)) return {};
    int32_t first = index;
    while (!offsets.first_on_rank(token.topk_entries, first)) --first;
    Awaited awaited =
        operands.is_in_ring(entry) ? operands.in_ring(token, first, column) : operands.in_place(entry);
    awaited.operand.weight = weight;
    awaited.operand.group = group;
    // Its flag is still awaited, or the row could arrive after a later token has taken its ring slot.
    if (left_out) awaited.operand = {};
    return awaited;
  }
};

}  // namespace ferry
