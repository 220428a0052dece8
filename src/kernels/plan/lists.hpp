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
  ListRun* const runs = opaque(lists.sent_runs + tile * shape.node_ranks);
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

  ListEntry* const entries = opaque(lists.entries_of(tile, shape));
  const bool several_steps = shape.num_topk > Warp::kLanes;
  int32_t last_free = kTileTokens * shape.num_topk - 1;
  for_each_entry(
      warp, routing.tokens, [&](int32_t token) { return routing.count_of(token); },
      [&](int32_t token, int32_t index) { return routing.entry_at(token, index); },
      [&](bool valid, int32_t token, int32_t index, TopkEntry topk_entry) {
        const int32_t rank = shape.rank_of(topk_entry.expert);
        const auto rank_at = [&](int32_t other) {
          return shape.rank_of(routing.entry_at(token, other).expert);
        };
        // An entry's neighbours are in the next lanes, unless its token takes several steps.
        int32_t previous = warp.shuffle(rank, max(warp.lane() - 1, 0));
        if (several_steps && warp.lane() == 0 && valid && index > 0) previous = rank_at(index - 1);
        const bool follows = valid && index > 0 && previous == rank;
        const uint32_t followers = warp.ballot(follows);
        const int32_t free = last_free - count_bits(followers & bits_below(warp.lane()));
        last_free -= count_bits(followers);
        if (!valid) return;
        const float weight = call.weighted ? routing.weight_at(token, index, topk_entry) : 0;
        int32_t others = lowest_bit(~(followers >> warp.lane() >> 1));
        if (several_steps && !follows && warp.lane() + others == Warp::kLanes - 1) {
          const int32_t later = routing.count_of(token) - index - 1;
          FERRY_ROLLED
          while (others < later && rank_at(index + others + 1) == rank) ++others;
        }
        warp.store(entries + (follows ? free : warp.load(runs + rank).index_of(token)),
                   {topk_entry, weight, ListLink{others, free, index}.pack(shape)});
      });
}

}  // namespace ferry
