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

}  // namespace ferry
