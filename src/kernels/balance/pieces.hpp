// Writes the map by which a dispatch takes the pieces of this rank's experts to the slots of their replicas.
#pragma once

#include "common/balance_call.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

/// For one warp. Each slot adds a hash of its position and its expert, so the order of the sum is free.
template <class Warp>
FERRY_WORK void write_checksum(Warp& warp, const BalanceCall& call) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15U;
  int64_t sum = 0;
  for_each(warp, call.slots(), [&](int32_t slot) {
    const auto expert = static_cast<uint32_t>(call.piece_map.slot_experts[slot]);
    const uint64_t hash = (static_cast<uint64_t>(slot) << 32 | expert) * kOdd;
    sum += static_cast<int64_t>((hash ^ hash >> 32) * kOdd >> 32);
  });
  sum = total(warp, sum);
  if (warp.lane() == 0) *call.piece_map.checksum = static_cast<uint32_t>(sum);
}

/// Each warp takes a run of pieces, and each lane a column at a time, so that few stores wait for a load.
template <class Warp>
FERRY_WORK void route_pieces(Warp& warp, const BalanceCall& call) {
  if (warp.index() == 0) write_checksum(warp, call);
  const PieceMapArgs& args = call.piece_map;
  const auto pieces = static_cast<int32_t>(args.pieces);
  const auto per_rank = static_cast<int32_t>(args.slots_per_rank - args.first_slot);
  const int32_t columns = call.shape.ranks * per_rank;
  const int32_t each = ceil_div(call.tokens, warp.num_warps());
  const int32_t begin = min(warp.index() * each, call.tokens);
  const int32_t end = min(begin + each, call.tokens);
  for_each(warp, columns, [&](int32_t column) {
    const int32_t rank = column / per_rank;
    const int64_t slot = args.first_slot + column % per_rank;
    const bool takes = rank != call.rank || slot >= args.own_slots;
    const int64_t wanted = args.slot_experts[rank * args.slots_per_rank + slot] - args.first_expert;
    FERRY_ROLLED
    for (int32_t piece = begin, sent = begin / pieces; piece < end; ++sent) {
      const int64_t local = args.local_experts != nullptr ? args.local_experts[sent] : sent;
      FERRY_ROLLED
      for (; piece < min(end, (sent + 1) * pieces); ++piece) {
        static_cast<uint8_t*>(args.map)[int64_t{piece} * columns + column] = takes && local == wanted ? 1 : 0;
      }
    }
  });
}

}  // namespace ferry
