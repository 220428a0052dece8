// Writes one tile of a source's `Lists`, and tells each rank of the node where its entries lie. A source does
// this for its own node, and its relay on each other node.
#pragma once

#include "kernels/plan/tile.hpp"
#include "kernels/primitives/steps.hpp"

namespace ferry {

/// `Routing` describes the tile. Its tokens count from the start of the tile, and their top-k entries on this
/// node are sorted by rank:
///
///   tokens, count_of(token)
///   mask_of(rank)                        the tokens that go to the rank
///   entry_at(token, index)               a `TopkEntry`
///   weight_at(token, index, topk_entry)
template <class Warp, class Routing>
FERRY_WORK void write_lists(WarpContext<Warp>& ctx, const PlanCall& call, const Lists& lists, int32_t source,
                            int32_t tile, const Routing& routing) {
  Warp& warp = ctx.warp;
  const Shape& shape = call.route.shape;
  ListRun* const runs = lists.sent_runs + tile * shape.node_ranks;
  uint32_t mask = 0;
  scan_range(
      warp, shape.node_ranks,
      [&](int32_t rank) {
        mask = routing.mask_of(rank);
        return count_bits(mask);
      },
      [&](int32_t rank, int32_t first) {
        warp.store(runs + rank, {mask, first});
        if (ctx.excluded(rank)) return;
        warp.store(call.lists.in(ctx.slot(rank).data, shape).runs + tile * shape.ranks + source,
                   {mask, first});
        count_link(ctx, rank, sizeof(ListRun));
      });
  warp.sync();

  struct Neighbours {
    TopkEntry topk_entry;
    int32_t previous;  ///< The experts of the token's entries before and after it, or -1.
    int32_t next;
  };
  ListEntry* const entries = lists.entries_of(tile, shape);
  int32_t last_free = kTileTokens * shape.num_topk - 1;
  for_each_entry(
      warp, routing.tokens, [&](int32_t token) { return routing.count_of(token); },
      [&](int32_t token, int32_t index) {
        return Neighbours{
            routing.entry_at(token, index), index > 0 ? routing.entry_at(token, index - 1).expert : -1,
            index + 1 < routing.count_of(token) ? routing.entry_at(token, index + 1).expert : -1};
      },
      [&](bool valid, int32_t token, int32_t index, const Neighbours& found) {
        const int32_t rank = shape.rank_of(found.topk_entry.expert);
        const auto on_same_rank = [&](int32_t other) { return other >= 0 && shape.rank_of(other) == rank; };
        const bool follows = valid && on_same_rank(found.previous);
        const uint32_t followers = warp.ballot(follows);
        const int32_t free = last_free - count_bits(followers & bits_below(warp.lane()));
        last_free -= count_bits(followers);
        if (!valid) return;
        const float weight = call.weighted ? routing.weight_at(token, index, found.topk_entry) : 0;
        int32_t others = 0;
        if (!follows && on_same_rank(found.next)) {
          const int32_t later = routing.count_of(token) - index - 1;
          FERRY_ROLLED
          for (others = 1;
               others < later && on_same_rank(routing.entry_at(token, index + others + 1).expert);) {
            ++others;
          }
        }
        warp.store(entries + (follows ? free : warp.load(runs + rank).index_of(token)),
                   {found.topk_entry, weight, ListLink{others, free, index}.pack(shape)});
      });
}

}  // namespace ferry
