// Plans which spare slots take which experts' rows, from the counts of all ranks.
//
// A greedy plan aims at a *level* of load. The fullest rank gives rows of its hottest expert to the rank with
// the most room below the level, and fills that room if it can. So most moves finish a rank, and each takes
// four searches by one warp. Too low a level can use up the slots, or leave only moves that do not pay, so a
// block's warps try several levels at once.
//
// Every block of every rank makes the same plan by itself. The arithmetic is in integers, ties go to the
// lowest index, and the choice among the levels does not depend on how many are tried at once.
#pragma once

#include "common/balance_call.hpp"
#include "kernels/balance/entries.hpp"

namespace ferry {

template <class Warp>
class MovePlanner {
 public:
  struct Plan {
    Moves moves;
    int32_t count;
  };

  FERRY_WORK MovePlanner(Warp& warp, const BalanceCall& call, const BalanceScratch& scratch)
      : warp_(warp), call_(call), shape_(call.shape), scratch_(scratch) {}

  /// Collective in the block. Finds the ranks that take part, and the loads. Returns how many of those
  /// ranks come before this one.
  FERRY_WORK int32_t add_counts() {
    const int32_t sources = min(*call_.memory.num_sources, shape_.ranks);
    int16_t* node = scratch_.node();
    for_each_in_block(warp_, shape_.ranks, [&](int32_t rank) {
      node[rank] = -1;
      scratch_.own_load()[rank] = 0;
    });
    warp_.sync_block(true);
    for_each_in_block(warp_, sources, [&](int32_t source) {
      const int32_t rank = call_.memory.all_counts[source * call_.row_words() + shape_.experts];
      if (rank >= 0 && rank < shape_.ranks) node[rank] = static_cast<int16_t>(call_.memory.node_of[rank]);
    });
    warp_.sync_block(true);
    for_each_in_block(warp_, shape_.experts, [&](int32_t expert) { add_counts_of(expert, sources); });
    warp_.sync_block(true);
    return min(present_below(call_.rank), sources);
  }

  /// Collective in the block. Takes the lowest level that is reached, unless a lower one gave a better plan.
  FERRY_WORK Plan plan() {
    const int32_t* own_load = scratch_.own_load();
    const int32_t fullest = largest(shape_.ranks, [&](int32_t rank) { return own_load[rank]; }).value;
    int64_t rows = 0;
    for_each(warp_, shape_.ranks, [&](int32_t rank) { rows += own_load[rank]; });
    const int64_t mean = ceil_div<int64_t>(total(warp_, rows), max(present_below(shape_.ranks), 1));
    if (fullest <= mean + mean / kEvenWithin) return {};

    const int32_t own_plan = warp_.warp_in_block();
    int32_t best = -1;
    int32_t to_beat = fullest - call_.node_cost + 1;
    bool chosen = false;
    // Each turn tries the levels from `first` on. If the best plan is then gone, one more makes it again.
    for (int32_t first = 0;;) {
      if (own_plan < (chosen ? 1 : min(scratch_.plans(), BalanceCall::kLevels - first))) {
        const BalanceScratch::Outcome outcome = fill(own_plan, level_at(first + own_plan, mean, fullest));
        if (warp_.lane() == 0 && !chosen) scratch_.outcomes()[first + own_plan] = outcome;
      }
      warp_.sync_block(true);
      const int32_t end = min(first + scratch_.plans(), BalanceCall::kLevels);
      FERRY_ROLLED
      for (int32_t index = first; index < end && !chosen; ++index) {
        const BalanceScratch::Outcome outcome = scratch_.outcomes()[index];
        if (outcome.fullest < to_beat) best = index;
        to_beat = min(to_beat, outcome.fullest);
        chosen = outcome.reached || index + 1 == BalanceCall::kLevels;
      }
      if (chosen && best < 0) return {};
      if (chosen && best >= first) return {scratch_.moves(best - first), scratch_.outcomes()[best].moves};
      first = chosen ? best : end;
    }
  }

 private:
  /// A batch is left alone if no rank is above the mean by more than one part in this many.
  static constexpr int32_t kEvenWithin = 50;
  /// A rank of another node is taken only if it has room for more than this many times as many rows.
  static constexpr int32_t kNodePreference = 4;

  struct Largest {
    int32_t value;
    int32_t index;
  };

  /// The levels lie above the mean by 1, 2, 3, 4, 6, 8, 12 and so on up to 256 parts in 128.
  static FERRY_WORK int32_t level_at(int32_t index, int64_t mean, int32_t fullest) {
    const int64_t parts = ((2 + (index + 1) % 2) << (index + 1) / 2) / 2;
    return static_cast<int32_t>(min<int64_t>(mean + mean * parts / 128, fullest));
  }

  /// The first of the largest among `value_of(i)` for `i < count`. Values below 0 count as 0.
  template <class ValueOf>
  FERRY_WORK Largest largest(int32_t count, ValueOf value_of) const {
    Largest own{0, 0};
    for_each(warp_, count, [&](int32_t i) {
      const int32_t value = value_of(i);
      if (value > own.value) own = {value, i};
    });
    const int32_t value = maximum(warp_, own.value);
    return {value, -maximum(warp_, own.value == value ? -own.index : -count)};
  }

  FERRY_WORK int32_t present_below(int32_t end) const {
    int32_t count = 0;
    for_each(warp_, end, [&](int32_t rank) { count += scratch_.node()[rank] >= 0; });
    return total(warp_, count);
  }

  /// In one lane.
  FERRY_WORK void add_counts_of(int32_t expert, int32_t sources) const {
    const int64_t all = column_sum(call_.memory.all_counts + expert, sources, call_.row_words());
    // The limits keep loads and positions within 32 bits. Rows beyond them follow the expert's last move.
    const int32_t rank = shape_.rank_of(expert);
    const int32_t limit = static_cast<int32_t>(kMaxRows) / shape_.experts_per_rank;
    const int32_t rows = scratch_.node()[rank] < 0 ? 0 : static_cast<int32_t>(min<int64_t>(all, limit));
    scratch_.rows(scratch_.plans())[expert] = rows;
    warp_.add(scratch_.own_load() + rank, rows);
    if (warp_.block_index() != 0 || rank != call_.rank) return;
    const int32_t local = shape_.local_expert(expert);
    if (call_.out.expert_rows != nullptr) {
      call_.out.expert_rows[local] = static_cast<int32_t>(min(all, kMaxRows));
    }
    // Unlike a load and a store, an atomic addition makes the warp wait for nothing.
    if (call_.memory.total_rows != nullptr) {
      warp_.add(call_.memory.total_rows + local, static_cast<uint64_t>(all));
    }
  }

  /// Makes the greedy plan for one level, in this warp.
  FERRY_WORK BalanceScratch::Outcome fill(int32_t plan, int32_t level) const {
    const Moves moves = scratch_.moves(plan);
    const int16_t* node = scratch_.node();
    int32_t* rows = scratch_.rows(plan);
    int32_t* load = scratch_.load(plan);
    int16_t* used = scratch_.used_slots(plan);
    for_each(warp_, shape_.experts, [&](int32_t expert) {
      rows[expert] = scratch_.rows(scratch_.plans())[expert];
      moves.head[expert] = -1;
    });
    for_each(warp_, shape_.ranks, [&](int32_t rank) {
      load[rank] = scratch_.own_load()[rank];
      used[rank] = static_cast<int16_t>(node[rank] < 0 ? call_.slots_per_rank : shape_.experts_on(rank));
    });
    const auto room_on = [&](int32_t rank) {
      return used[rank] < call_.slots_per_rank ? level - load[rank] : 0;
    };

    // Each move takes a spare slot, which bounds the loop.
    FERRY_ROLLED
    for (int16_t move = 0;; ++move) {
      warp_.sync();
      const Largest from = largest(shape_.ranks, [&](int32_t rank) { return load[rank]; });
      const int32_t excess = from.value - level;
      if (excess < call_.node_cost) return {from.value, move, true};

      const int32_t first = from.index * shape_.experts_per_rank;
      const Largest hot = largest(shape_.experts_on(from.index), [&](int32_t i) { return rows[first + i]; });
      const int16_t home = node[from.index];
      const Largest near =
          largest(shape_.ranks, [&](int32_t rank) { return node[rank] == home ? room_on(rank) : 0; });
      const Largest far =
          largest(shape_.ranks, [&](int32_t rank) { return node[rank] != home ? room_on(rank) : 0; });
      const int32_t near_gain = min(min(hot.value, excess), near.value);
      const int32_t far_gain = min(min(hot.value, excess), far.value);
      const bool near_pays = near_gain >= call_.node_cost;
      const bool far_pays = far_gain >= call_.net_cost;
      // The layer waits for the fullest rank, so moves for the others would gain nothing.
      if (!near_pays && !far_pays) return {from.value, move, false};

      const bool stays = near_pays && (!far_pays || int64_t{near_gain} * kNodePreference >= far_gain);
      const Largest to = stays ? near : far;
      warp_.sync();
      if (warp_.lane() == 0) {
        // More than the excess may go. The rank then has room of its own, and the other needs no second move.
        const int32_t amount = min(hot.value, to.value);
        const int32_t expert = first + hot.index;
        load[from.index] = from.value - amount;
        load[to.index] = level - to.value + amount;
        moves.first_row[move] = rows[expert] = hot.value - amount;
        moves.slot[move] = static_cast<int16_t>(to.index * call_.slots_per_rank + used[to.index]++);
        moves.expert[move] = static_cast<int16_t>(expert);
        moves.next[move] = moves.head[expert];
        moves.head[expert] = move;
      }
    }
  }

  Warp& warp_;
  const BalanceCall& call_;
  const Shape& shape_;
  const BalanceScratch& scratch_;
};

}  // namespace ferry
