// Counts where a routing would send its tokens, for callers that ask before they dispatch. No peer takes
// part.
//
// Each block counts a range of the tokens in its scratch memory, and adds that to the totals once.
#pragma once

#include "common/calls.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

/// `call.counts` must be zero.
template <class Warp>
FERRY_WORK void count_dispatch_layout(Warp& warp, const DispatchLayoutCall& call) {
  const Shape& shape = call.shape;
  const int32_t each = ceil_div(call.tokens, warp.num_blocks());
  const int32_t first = min(warp.block_index() * each, call.tokens);
  const int32_t tokens = min(each, call.tokens - first);
  auto* counts = at_offset<int32_t>(warp.scratch(), 0);
  std::byte* map = call.map + int64_t{first} * shape.ranks;
  for_each_in_block(warp, call.length(), [&](int32_t i) { counts[i] = 0; });
  if (warp.warp_in_block() == 0) warp.fill(map, 0, int64_t{tokens} * shape.ranks);
  warp.sync_block(true);

  const auto expert_at = [&](int32_t cell) {
    const int64_t id = read_id(call.ids, call.wide_ids, int64_t{first} * shape.num_topk + cell);
    return id >= 0 && id < shape.experts ? static_cast<int32_t>(id) : -1;
  };
  for_each_in_block(warp, tokens * shape.num_topk, [&](int32_t cell) {
    const int32_t expert = expert_at(cell);
    if (expert < 0) return;
    const int32_t token = cell / shape.num_topk;
    const int32_t rank = shape.rank_of(expert);
    const int32_t group_first = rank - rank % call.group_ranks;
    bool first_on_rank = true;
    bool first_in_group = true;
    for (int32_t earlier = token * shape.num_topk; earlier < cell; ++earlier) {
      const int32_t other = expert_at(earlier);
      const int32_t other_rank = other < 0 ? -1 : shape.rank_of(other);
      first_on_rank = first_on_rank && other_rank != rank;
      first_in_group =
          first_in_group && (other_rank < group_first || other_rank >= group_first + call.group_ranks);
    }
    warp.add(counts + expert, 1);
    if (!first_on_rank) return;
    map[int64_t{token} * shape.ranks + rank] = std::byte{1};
    warp.add(counts + shape.experts + rank, 1);
    if (first_in_group) warp.add(counts + shape.experts + shape.ranks + rank / call.group_ranks, 1);
  });
  warp.sync_block(true);

  for_each_in_block(warp, call.length(), [&](int32_t i) {
    if (counts[i] != 0) warp.add(call.counts + i, counts[i]);
  });
}

}  // namespace ferry
