// Goes through the top-k entries of a routing, and counts them for each expert: the first step of balancing.
#pragma once

#include "common/balance_call.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

struct RoutingCell {
  int64_t index;   ///< In the routing, or -1 in a lane that has no cell.
  int64_t id;      ///< Unchecked. For a map it is the cell's column, or -1.
  int32_t expert;  ///< The id if that is in range, and else -1.
  int32_t token;   ///< Only where a map selects an expert.
};

struct TokenRange {
  int32_t begin;
  int32_t end;
};

/// This warp's tokens, if the first `warps` of its block share the part.
template <class Warp>
FERRY_WORK TokenRange tokens_of_warp(Warp& warp, const BalanceCall& call, int32_t part, int32_t warps) {
  const int32_t first = call.first_token_of(part);
  const int32_t end = call.first_token_of(part + 1);
  const int32_t each = ceil_div(end - first, warps);
  return {min(first + warp.warp_in_block() * each, end), min(first + (warp.warp_in_block() + 1) * each, end)};
}

/// Calls `visit(cell)` in all lanes, for the tokens' cells in their order.
template <class Warp, class Visit>
FERRY_WORK void for_each_cell(Warp& warp, const BalanceCall& call, TokenRange tokens, Visit visit) {
  constexpr int32_t kInFlight = 8;
  constexpr int32_t kRunTokens = 1 << 16;  // The cells of so many tokens can be counted in 32 bits.
  const Shape& shape = call.shape;
  FERRY_ROLLED
  for (int32_t first = tokens.begin; first < tokens.end; first += kRunTokens) {
    const int64_t before = int64_t{first} * shape.num_topk;
    const int32_t cells = min(kRunTokens, tokens.end - first) * shape.num_topk;
    FERRY_ROLLED
    for (int32_t base = 0; base < cells; base += kInFlight * Warp::kLanes) {
      int64_t values[kInFlight];
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) {
        const int64_t at = before + min(base + i * Warp::kLanes + warp.lane(), cells - 1);
        values[i] = shape.is_map ? static_cast<const uint8_t*>(call.routing)[at]
                                 : read_id(call.routing, call.wide_ids, at);
      }
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (base + i * Warp::kLanes >= cells) break;
        const int32_t at = base + i * Warp::kLanes + warp.lane();
        RoutingCell cell{at < cells ? before + at : -1, -1, -1, 0};
        if (at < cells && !shape.is_map) {
          cell.id = values[i];
        } else if (at < cells && values[i] != 0) {
          cell.id = at % shape.experts;
          cell.token = first + at / shape.experts;
        }
        if (cell.id >= 0 && cell.id < shape.experts) cell.expert = static_cast<int32_t>(cell.id);
        visit(cell);
      }
    }
  }
}

/// Each block counts its parts in its scratch memory, and the last to finish adds them up.
template <class Warp>
FERRY_WORK void count_entries(Warp& warp, const BalanceCall& call) {
  const int32_t experts = call.shape.experts;
  auto* counts = at_offset<int32_t>(warp.scratch(), 0);
  FERRY_ROLLED
  for (int32_t part = warp.block_index(); part < call.parts; part += warp.num_blocks()) {
    for_each_in_block(warp, experts, [&](int32_t expert) { counts[expert] = 0; });
    warp.sync_block(true);
    for_each_cell(warp, call, tokens_of_warp(warp, call, part, warp.warps_per_block()),
                  [&](const RoutingCell& cell) {
                    if (cell.expert >= 0) warp.add(counts + cell.expert, 1);
                  });
    warp.sync_block(true);
    for_each_in_block(warp, experts, [&](int32_t expert) {
      call.memory.part_counts[part * experts + expert] = counts[expert];
    });
  }

  // The block's barriers carry the other warps' accesses into the first warp's arrival, and out of it.
  warp.sync_block(true);
  if (!warp.sync_block(warp.warp_in_block() != 0 ||
                       arrives_last(warp, call.memory.arrivals, warp.num_blocks()))) {
    return;
  }
  for_each_in_block(warp, call.row_words(), [&](int32_t word) {
    int32_t sum = word < experts ? 0 : call.rank;
    FERRY_UNROLL
    for (int32_t part = 0; word < experts && part < call.parts; ++part) {
      sum += call.memory.part_counts[part * experts + word];
    }
    call.memory.own_counts[word] = sum;
  });
}

}  // namespace ferry
