// Writes the map by which a dispatch takes the pieces of this rank's experts to the slots of their replicas.
#pragma once

#include "common/balance_call.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

/// Each warp takes a run of pieces, and each lane a column at a time, so that no store waits for a load.
template <class Warp>
FERRY_WORK void route_pieces(Warp& warp, const BalanceCall& call) {
  const Shape& shape = call.shape;
  const int32_t per_rank = call.most_spare_slots();
  const int32_t columns = shape.ranks * per_rank;
  const int32_t each = ceil_div(call.tokens, warp.num_warps());
  const int32_t begin = min(warp.index() * each, call.tokens);
  const int32_t end = min(begin + each, call.tokens);
  for_each(warp, columns, [&](int32_t column) {
    const int32_t rank = column / per_rank;
    const int32_t slot = (rank + 1) * call.slots_per_rank - per_rank + column % per_rank;
    const int64_t local = int64_t{call.slot_experts[slot]} - call.rank * shape.experts_per_rank;
    // With uneven ranks, the columns include some of this rank's own slots.
    const int64_t first = rank == call.rank ? call.tokens : local * call.pieces;
    FERRY_ROLLED
    for (int64_t piece = begin; piece < end; ++piece) {
      static_cast<uint8_t*>(call.out.routing)[piece * columns + column] =
          piece >= first && piece < first + call.pieces ? 1 : 0;
    }
  });
}

}  // namespace ferry
