// Writes one tile of a source's `Lists`, and tells each rank of the node where its entries lie. A source does
// this for its own node, and its relay on each other node.
#pragma once

#include "kernels/plan/tile.hpp"
#include "kernels/primitives/steps.hpp"

namespace ferry {

/// Calls `visit(rank, run)` in some lane for each rank of the node. Returns the entries of all runs.
template <class Warp, class MaskOf, class Visit>
FERRY_WORK int32_t for_each_run(Warp& warp, const Shape& shape, MaskOf mask_of, Visit visit) {
  uint32_t mask = 0;
  return scan_range(
      warp, shape.node_ranks,
      [&](int32_t rank) {
        mask = mask_of(rank);
        return count_bits(mask);
      },
      [&](int32_t rank, int32_t first) {
        visit(rank, ListRun{mask, first});
      });
}

/// For one lane.
template <class Warp>
FERRY_WORK void send_run(WarpContext<Warp>& ctx, const PlanCall& call, int32_t source, int32_t tile,
                         int32_t rank, ListRun run) {
  const Shape& shape = call.route.shape;
  ctx.warp.store(call.lists.in(ctx.slot(rank).data, shape).runs + tile * shape.ranks + source, run);
  count_link(ctx, rank, sizeof run);
}

/// A tile is filled from the back, from `last_free` on, with the entries that follow another of their token
/// on their rank. `followers` has a bit for each such among some sorted entries. Returns the link of the one
/// at `place`. If that follows another, `next` is where it lies itself.
FERRY_WORK ListLink link_at(uint32_t followers, int32_t place, int32_t last_free, int32_t index) {
  return {lowest_bit(~(followers >> place >> 1)), last_free - count_bits(followers & bits_below(place)),
          index};
}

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
  for_each_run(
      warp, shape, [&](int32_t rank) { return routing.mask_of(rank); },
      [&](int32_t rank, ListRun run) {
        warp.store(runs + rank, run);
        if (!ctx.excluded(rank)) send_run(ctx, call, source, tile, rank, run);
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
        ListLink link = link_at(followers, warp.lane(), last_free, index);
        last_free -= count_bits(followers);
        if (!valid) return;
        const float weight = call.weighted ? routing.weight_at(token, index, topk_entry) : 0;
        if (several_steps && !follows && warp.lane() + link.others == Warp::kLanes - 1) {
          const int32_t left = routing.count_of(token) - index - 1;
          FERRY_ROLLED
          while (link.others < left && rank_at(index + link.others + 1) == rank) ++link.others;
        }
        warp.store(entries + (follows ? link.next : warp.load(runs + rank).index_of(token)),
                   {topk_entry, weight, link.pack(ListLink::width_for(shape))});
      });
}

}  // namespace ferry
