// Goes through the top-k entries of a routing, and counts them for each expert: the first step of balancing.
#pragma once

#include "common/balance_call.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

struct RoutingCell {
  static constexpr int32_t kNoExpert = -1;
  static constexpr int32_t kBadId = -2;

  int64_t index;   ///< In the routing, or -1 in a lane that has no cell.
  int32_t expert;  ///< Or one of the two values above.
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

inline constexpr int32_t kLoadsInFlight = 8;

/// In one lane: the sum of the first `rows` counts in a column of a table. A negative one adds nothing.
FERRY_WORK int64_t column_sum(const int32_t* column, int32_t rows, int32_t row_words) {
  int64_t sum = 0;
  FERRY_ROLLED
  for (int32_t first = 0; first < rows; first += kLoadsInFlight) {
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kLoadsInFlight; ++i) {
      const int32_t count = column[static_cast<uint32_t>(min(first + i, rows - 1) * row_words)];
      sum += static_cast<uint32_t>(first + i < rows ? max(count, 0) : 0);
    }
  }
  return sum;
}

/// Reads a lane's cells, from `at` on and up to `last`. A cell that a map selects gives 0.
template <class Warp, class Cell>
FERRY_WORK void load_cells(const Cell* cells, int32_t at, int32_t last, int32_t experts,
                           int32_t (&values)[kLoadsInFlight]) {
  FERRY_UNROLL_ALL
  for (int32_t i = 0; i < kLoadsInFlight; ++i) {
    const Cell cell = cells[min(at + i * Warp::kLanes, last)];
    if constexpr (sizeof(Cell) == 1) {
      values[i] = cell != 0 ? 0 : RoutingCell::kNoExpert;
    } else {
      values[i] = cell >= -1 && cell < experts ? static_cast<int32_t>(cell) : RoutingCell::kBadId;
    }
  }
}

/// Calls `visit(cell)` in all lanes, for the tokens' cells in their order.
template <class Warp, class Visit>
FERRY_WORK void for_each_cell(Warp& warp, const BalanceCall& call, TokenRange tokens, Visit visit) {
  constexpr int32_t kRunTokens = 1 << 16;  // The cells of so many tokens can be counted in 32 bits.
  const Shape& shape = call.shape;
  FERRY_ROLLED
  for (int32_t first = tokens.begin; first < tokens.end; first += kRunTokens) {
    const int64_t before = int64_t{first} * shape.num_topk;
    const int32_t cells = min(kRunTokens, tokens.end - first) * shape.num_topk;
    FERRY_ROLLED
    for (int32_t base = 0; base < cells;) {
      int32_t values[kLoadsInFlight];
      const auto load = [&](const auto* routing) {
        load_cells<Warp>(routing + before, base + warp.lane(), cells - 1, shape.experts, values);
      };
      if (shape.is_map) {
        load(static_cast<const uint8_t*>(call.routing));
      } else if (call.wide_ids) {
        load(static_cast<const int64_t*>(call.routing));
      } else {
        load(static_cast<const int32_t*>(call.routing));
      }
      // A warp usually comes here once, from a cold instruction cache, so the code has one copy of `visit`.
      // The values move down, since an index would take them out of the registers.
      const int32_t end = min(base + kLoadsInFlight * Warp::kLanes, cells);
      FERRY_ROLLED
      for (; base < end; base += Warp::kLanes) {
        const int32_t at = base + warp.lane();
        RoutingCell cell{at < cells ? before + at : -1, at < cells ? values[0] : RoutingCell::kNoExpert, 0};
        if (shape.is_map && cell.expert == 0) {
          cell.expert = at % shape.experts;
          cell.token = first + at / shape.experts;
        }
        visit(cell);
        FERRY_UNROLL_ALL
        for (int32_t i = 1; i < kLoadsInFlight; ++i) values[i - 1] = values[i];
      }
    }
  }
}

/// Each block counts its parts in its scratch memory, and the last to finish adds them up.
template <class Warp>
FERRY_WORK void count_entries(Warp& warp, const BalanceCall& call) {
  const int32_t experts = call.shape.experts;
  auto* counts = at_offset<int32_t>(warp.scratch(), 0);
  warp.let_next_kernel_start();
  // The planner will need these, and the last batch's rows have pushed them out of the cache.
  if (warp.index() == 0) warp.prefetch(call.memory.node_of, call.shape.ranks * 4);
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
    call.memory.own_counts[word] =
        word < experts ? static_cast<int32_t>(column_sum(call.memory.part_counts + word, call.parts, experts))
                       : call.rank;
  });
}

}  // namespace ferry
