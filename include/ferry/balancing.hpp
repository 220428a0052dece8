// Evens out the ranks' loads in each batch, with replicas of hot experts. See docs/balancing.md.
//
// Each rank has `ceil(num_experts / ranks) + spare_experts` *slots*: its own experts, and then spare ones. A
// balanced dispatch is an ordinary one whose experts are those slots.
#pragma once

#include <cstdint>

#include "ferry/types.hpp"

namespace ferry {

/// Equal on all ranks.
struct Balancing {
  std::int64_t num_experts = 0;
  std::int64_t spare_experts = 0;
  /// The size of one expert's weights, or 0. With it, a replica is made only if its rows pay for the copy.
  std::int64_t expert_bytes = 0;
};

/// The slots of all ranks together, which are at most `kMaxExperts`.
FERRY_API std::int64_t balanced_slots(const Balancing& balancing, std::int64_t ranks);

/// Dense memory on the device, which `Exchange::balance` fills in stream order.
struct BalanceOutputs {
  void* routing = nullptr;  ///< Shaped like the dispatch's ids, or for a map [tokens, slots] bytes.
  /// For a map with weights: [tokens, slots], to take their place. It is written where the map selects. If it
  /// is null, the caller arranges them.
  float* weights = nullptr;
  /// [slots], equal on all ranks: each slot's expert, or -1. A rank's empty slots are its last.
  std::int32_t* slot_experts = nullptr;
  /// [local experts], or null: how often all ranks chose each, wherever the rows go.
  std::int32_t* expert_rows = nullptr;
};

/// For `Exchange::map_pieces`. Weights travel as a dispatch whose tokens are equal *pieces* of the experts,
/// and whose experts are slots. The pointers are to dense memory on the device.
struct PieceMapArgs {
  const std::int32_t* slot_experts = nullptr;  ///< [ranks, slots_per_rank]: each slot's expert, or -1.
  std::int64_t slots_per_rank = 0;
  std::int64_t first_slot = 0;  ///< The map has a column for each rank's slots from this one on.
  std::int64_t own_slots = 0;   ///< So many of this rank's first slots get nothing.

  std::int64_t first_expert = 0;                ///< The id of this rank's first.
  std::int64_t experts = 0;                     ///< How many it sends.
  const std::int64_t* local_experts = nullptr;  ///< [experts]: which these are, or null for its first ones.
  std::int64_t pieces = 0;                      ///< Of each.

  void* map = nullptr;                ///< [experts * pieces, columns] bytes: the dispatch's routing.
  std::uint32_t* checksum = nullptr;  ///< Of `slot_experts`, for `DispatchArgs::checksum`.
  int num_sms = 0;                    ///< In place of the exchange's, for this call.
  Stream stream = nullptr;
};

}  // namespace ferry
