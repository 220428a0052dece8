// Balances a dispatch in two kernels, between which the ranks gather their counts. Neither waits for a peer.
//
// The second plans the moves, and then rewrites the routing from experts to slots. A top-k entry's position
// among its expert's rows decides its slot: the count in earlier ranks, parts and warps, and before it in its
// own warp.
#pragma once

#include "kernels/balance/entries.hpp"
#include "kernels/balance/pieces.hpp"
#include "kernels/balance/planner.hpp"

namespace ferry {

template <class Warp>
class SlotAssigner {
 public:
  using Plan = typename MovePlanner<Warp>::Plan;

  FERRY_WORK SlotAssigner(Warp& warp, const BalanceCall& call, const BalanceScratch& scratch, Plan plan,
                          int32_t earlier_sources)
      : warp_(warp),
        call_(call),
        shape_(call.shape),
        scratch_(scratch),
        plan_(plan),
        earlier_sources_(earlier_sources),
        warps_(min(warp.warps_per_block(), scratch.plans() + 1)) {}

  /// Collective in the block.
  FERRY_WORK void write_slot_experts() const {
    for_each_in_block(warp_, call_.slots(), [&](int32_t slot) {
      const int32_t rank = slot / call_.slots_per_rank;
      const int32_t local = slot % call_.slots_per_rank;
      call_.out.slot_experts[slot] =
          local < shape_.experts_on(rank) ? rank * shape_.experts_per_rank + local : -1;
    });
    warp_.sync_block(true);
    for_each_in_block(warp_, plan_.count, [&](int32_t move) {
      call_.out.slot_experts[plan_.moves.slot[move]] = plan_.moves.expert[move];
    });
  }

  /// Collective in the block, for its parts in ascending order.
  FERRY_WORK void assign(int32_t part) const {
    const TokenRange tokens = tokens_of_warp(warp_, call_, part, warps_);
    if (plan_.count > 0) find_positions(part, tokens);
    if (shape_.is_map) {
      warp_.fill(static_cast<std::byte*>(call_.out.routing) + int64_t{tokens.begin} * call_.slots(), 0,
                 int64_t{tokens.end - tokens.begin} * call_.slots());
      warp_.sync();
    }
    for_each_cell(warp_, call_, tokens, [&](const RoutingCell& cell) { write(cell, slot_of(cell.expert)); });
  }

 private:
  /// [expert]: the position of a warp's next top-k entry. The plans no longer need this memory.
  FERRY_WORK int32_t* positions(int32_t warp) const { return scratch_.rows(warp); }

  FERRY_WORK bool is_split(int32_t expert) const {
    return plan_.count > 0 && expert >= 0 && plan_.moves.head[expert] >= 0;
  }

  FERRY_WORK void find_positions(int32_t part, TokenRange tokens) const {
    const Moves& moves = plan_.moves;
    if (warp_.warp_in_block() < warps_) {
      int32_t* counts = positions(warp_.warp_in_block());
      warp_.sync();
      for_each(warp_, shape_.experts, [&](int32_t expert) { counts[expert] = 0; });
      warp_.sync();
      for_each_cell(warp_, call_, tokens, [&](const RoutingCell& cell) {
        if (is_split(cell.expert)) warp_.add(counts + cell.expert, 1);
      });
    }
    warp_.sync_block(true);
    for_each_in_block(warp_, shape_.experts, [&](int32_t expert) {
      if (!is_split(expert)) return;
      const int64_t in_ranks =
          column_sum(call_.memory.all_counts + expert, earlier_sources_, call_.row_words());
      const int64_t in_parts = column_sum(call_.memory.part_counts + expert, part, shape_.experts);
      auto position = static_cast<int32_t>(min(in_ranks, kMaxRows - 1) + in_parts);
      // Drops the moves whose rows all lie before this part, so that an entry looks at only one or two.
      int16_t& head = moves.head[expert];
      FERRY_ROLLED
      while (moves.next[head] >= 0 && moves.first_row[moves.next[head]] <= position) head = moves.next[head];
      FERRY_ROLLED
      for (int32_t warp = 0; warp < warps_; ++warp) {
        const int32_t count = positions(warp)[expert];
        positions(warp)[expert] = position;
        position += count;
      }
    });
    warp_.sync_block(true);
  }

  /// Collective. It is -1 for no expert.
  FERRY_WORK int32_t slot_of(int32_t expert) const {
    const Moves& moves = plan_.moves;
    const bool split = is_split(expert);
    int32_t slot = expert < 0 ? -1 : call_.home_slot(expert);
    if (warp_.ballot(split) == 0) return slot;
    int32_t* next = positions(warp_.warp_in_block());
    // A match takes longer the more keys differ.
    const uint32_t alike = warp_.match(split ? expert : -1);
    const int32_t position = split ? next[expert] + count_bits(alike & bits_below(warp_.lane())) : 0;
    warp_.sync();
    if (split && warp_.lane() == highest_bit(alike)) next[expert] = position + 1;
    FERRY_ROLLED
    for (int32_t move = split ? moves.head[expert] : -1; move >= 0 && moves.first_row[move] <= position;
         move = moves.next[move]) {
      slot = moves.slot[move];
    }
    warp_.sync();
    return slot;
  }

  FERRY_WORK void write(const RoutingCell& cell, int32_t slot) const {
    if (shape_.is_map) {
      if (slot < 0) return;
      const int64_t at = int64_t{cell.token} * call_.slots() + slot;
      static_cast<uint8_t*>(call_.out.routing)[at] = 1;
      if (call_.out.weights != nullptr) call_.out.weights[at] = call_.weights[cell.index];
      return;
    }
    if (cell.index < 0) return;
    int64_t id = slot;
    if (cell.expert == RoutingCell::kBadId) {
      id = bad_slot_for(read_id(call_.routing, call_.wide_ids, cell.index), shape_.experts, call_.slots());
    }
    if (call_.wide_ids) {
      static_cast<int64_t*>(call_.out.routing)[cell.index] = id;
    } else {
      static_cast<int32_t*>(call_.out.routing)[cell.index] = static_cast<int32_t>(id);
    }
  }

  Warp& warp_;
  const BalanceCall& call_;
  const Shape& shape_;
  const BalanceScratch& scratch_;
  const Plan plan_;
  const int32_t earlier_sources_;  ///< The rows of `BalanceMemory::all_counts` before this rank's.
  const int32_t warps_;  ///< Those of the block that have memory for positions. The others get no tokens.
};

template <class Warp>
FERRY_WORK void assign_slots(Warp& warp, const BalanceCall& call) {
  if (warp.block_index() >= call.parts) return;
  const BalanceScratch scratch(call, warp.scratch(), warp.warps_per_block());
  MovePlanner<Warp> planner(warp, call, scratch);
  const int32_t earlier_sources = planner.add_counts();
  const SlotAssigner<Warp> assigner(warp, call, scratch, planner.plan(), earlier_sources);
  if (warp.block_index() == 0) assigner.write_slot_experts();
  FERRY_ROLLED
  for (int32_t part = warp.block_index(); part < call.parts; part += warp.num_blocks()) assigner.assign(part);
}

template <class Warp>
FERRY_WORK void run_balance(Warp& warp, const BalanceCall& call) {
  if (call.step == BalanceCall::Step::kCount) {
    count_entries(warp, call);
  } else if (call.step == BalanceCall::Step::kAssign) {
    assign_slots(warp, call);
  } else {
    route_pieces(warp, call);
  }
}

}  // namespace ferry
