// The argument of the kernels that balance a dispatch, and the layout of their scratch memory.
//
// Each rank has the same number of *slots*: its own experts, and then spare ones. A *move* gives a spare slot
// the last rows that an expert still has, in the order of source rank, token and column.
#pragma once

#include "common/calls.hpp"
#include "ferry/balancing.hpp"

namespace ferry {

/// What an exchange keeps on the device for balancing.
struct BalanceMemory {
  const int32_t* node_of = nullptr;  ///< [ranks]
  uint64_t* arrivals = nullptr;      ///< It is 0 between kernels.
  int32_t* part_counts = nullptr;    ///< [parts][experts]
  int32_t* own_counts = nullptr;     ///< [row_words]: each expert's top-k entries, and then the rank.
  /// Those rows of all ranks that are not excluded, in their order. A failed call has none.
  const int32_t* all_counts = nullptr;
  const int32_t* num_sources = nullptr;
  uint64_t* total_rows = nullptr;  ///< Adds up `BalanceOutputs::expert_rows`, unless it is null.
};

struct BalanceCall {
  enum class Step {
    kCount,        ///< Fills `own_counts`, which the ranks then gather.
    kAssign,       ///< Plans the moves, and gives each top-k entry its slot.
    kRoutePieces,  ///< Serves `Exchange::map_pieces`.
  };

  /// The loads that the planner aims at, side by side in as many warps.
  static constexpr int32_t kLevels = 16;
  static constexpr int32_t kMaxParts = 32;

  Step step = Step::kCount;
  Shape shape;  ///< Of the router's own routing.
  int32_t slots_per_rank = 0;
  int32_t rank = 0;
  int32_t tokens = 0;
  int32_t parts = 1;  ///< Runs of tokens, each for one block.
  int32_t sms = 0;
  int32_t node_cost = 1;  ///< The fewest rows that pay for a move within a node.
  int32_t net_cost = 1;   ///< The same, between nodes.
  bool wide_ids = false;
  const void* routing = nullptr;
  const float* weights = nullptr;  ///< Of a map, or null.

  BalanceMemory memory;
  BalanceOutputs out;
  PieceMapArgs piece_map;  ///< For `kRoutePieces`, whose `tokens` are all the pieces.

  FERRY_SHARED int32_t slots() const { return shape.ranks * slots_per_rank; }
  FERRY_SHARED int32_t row_words() const { return (shape.experts + 4) / 4 * 4; }
  FERRY_SHARED int32_t home_slot(int32_t expert) const {
    return shape.rank_of(expert) * slots_per_rank + shape.local_expert(expert);
  }
  FERRY_SHARED int32_t first_token_of(int32_t part) const {
    return min(part * ceil_div(tokens, parts), tokens);
  }
};

/// An id that names no expert must name no slot either, so that the dispatch reports it. One that would is
/// subtracted from this.
inline constexpr int64_t kHiddenIds = -(int64_t{1} << 30);

FERRY_SHARED int64_t bad_slot_for(int64_t id, int32_t experts, int32_t slots) {
  return id >= experts && id < slots ? kHiddenIds - id : id;
}

/// The inverse, for the error's message.
inline int64_t bad_id_for(int64_t slot, int32_t experts, int32_t slots) {
  return slot <= kHiddenIds - experts && slot > kHiddenIds - slots ? kHiddenIds - slot : slot;
}

/// The moves of one plan. An expert's form a list, in the order of their rows.
struct Moves {
  int32_t* first_row;  ///< [move]
  int16_t* next;       ///< [move]: -1 ends the list.
  int16_t* slot;       ///< [move]
  int16_t* expert;     ///< [move]
  int16_t* head;       ///< [expert]: -1 if it keeps all its rows.
};

/// A block's scratch memory. It holds as many plans side by side as fit, and at least one.
class BalanceScratch {
 public:
  struct Outcome {
    int32_t fullest;  ///< The highest load of any rank.
    int16_t moves;
    bool reached;  ///< Whether that is the level, or too close to it for a move to pay.
  };

  FERRY_SHARED BalanceScratch(const BalanceCall& call, std::byte* base, int32_t warps)
      : base_(base),
        ranks_(call.shape.ranks),
        experts_(call.shape.experts),
        spares_(call.slots() - call.shape.experts) {
    const int32_t room = kScratchBytes - rows_at() - 4 * experts_;
    plans_ = min(min(warps, BalanceCall::kLevels), room / (4 * experts_ + plan_bytes()));
  }

  FERRY_SHARED int32_t plans() const { return plans_; }
  FERRY_SHARED int32_t bytes() const { return plan_at(plans_); }

  FERRY_SHARED Outcome* outcomes() const { return at_offset<Outcome>(base_, 0); }
  /// [rank]: the rows of its own experts.
  FERRY_SHARED int32_t* own_load() const { return at_offset<int32_t>(base_, kOutcomeBytes); }
  /// [rank]: its node, or -1 if it is excluded.
  FERRY_SHARED int16_t* node() const { return at_offset<int16_t>(base_, kOutcomeBytes + 4 * ranks_); }
  /// [expert]: the rows that it keeps in a plan. With `plans()` it is all its rows.
  FERRY_SHARED int32_t* rows(int32_t plan) const {
    return at_offset<int32_t>(base_, rows_at() + plan * 4 * experts_);
  }

  /// [rank]
  FERRY_SHARED int32_t* load(int32_t plan) const { return at_offset<int32_t>(base_, plan_at(plan)); }
  FERRY_SHARED Moves moves(int32_t plan) const {
    int32_t* first_row = load(plan) + ranks_;
    auto* next = reinterpret_cast<int16_t*>(first_row + spares_);
    int16_t* slot = next + spares_;
    int16_t* expert = slot + spares_;
    return {first_row, next, slot, expert, expert + spares_};
  }
  /// [rank]: its experts, and the spare slots that are taken.
  FERRY_SHARED int16_t* used_slots(int32_t plan) const { return moves(plan).head + experts_; }

 private:
  static constexpr int32_t kOutcomeBytes = BalanceCall::kLevels * sizeof(Outcome);
  // A rank takes 12 bytes, and an expert or a spare slot 10.
  static_assert(kOutcomeBytes + 12 * kMaxRanks + 10 * kMaxExperts + 8 <= kScratchBytes);

  FERRY_SHARED int32_t rows_at() const { return (kOutcomeBytes + 6 * ranks_ + 3) / 4 * 4; }
  FERRY_SHARED int32_t plan_bytes() const { return (6 * ranks_ + 10 * spares_ + 2 * experts_ + 3) / 4 * 4; }
  FERRY_SHARED int32_t plan_at(int32_t plan) const {
    return rows_at() + (plans_ + 1) * 4 * experts_ + plan * plan_bytes();
  }

  std::byte* base_;
  int32_t ranks_;
  int32_t experts_;
  int32_t spares_;
  int32_t plans_ = 0;
};

}  // namespace ferry
