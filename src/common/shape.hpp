// Which rank holds which expert, and the sizes that follow from it.
#pragma once

#include "common/records.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// The part of a routing that is equal on all ranks of a node. Ranks are known by position: see cluster.hpp.
struct Shape {
  int32_t ranks = 0;
  int32_t node_ranks = 0;
  int32_t experts = 0;
  int32_t num_topk = 0;  ///< Columns of the routing: top-k, or the experts of a map.
  int32_t experts_per_rank = 0;
  uint32_t reciprocal = 0;  ///< Of `experts_per_rank`, times 2^31.
  bool is_map = false;
  bool by_expert = false;

  static Shape make(int32_t ranks, int32_t experts, int32_t topk, bool is_map, Layout layout) {
    const int32_t per_rank = ceil_div(experts, ranks);
    const auto reciprocal = static_cast<uint32_t>(ceil_div<int64_t>(int64_t{1} << 31, per_rank));
    return {ranks,    ranks,      experts, is_map ? experts : topk,
            per_rank, reciprocal, is_map,  layout != Layout::kRank};
  }

  /// Bounds the experts' numbers. Across nodes a rank with fewer experts may have any position.
  FERRY_SHARED int32_t expert_numbers() const {
    return node_ranks < ranks ? ranks * experts_per_rank : experts;
  }

  FERRY_SHARED bool has_expert(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint32_t>(experts);
  }

  /// `expert / experts_per_rank`, exact while their product is below 2^31.
  FERRY_SHARED int32_t rank_of(int32_t expert) const {
    return static_cast<int32_t>(static_cast<uint64_t>(static_cast<uint32_t>(expert) * 2) * reciprocal >> 32);
  }
  FERRY_SHARED int32_t local_expert(int32_t expert) const {
    return expert - rank_of(expert) * experts_per_rank;
  }
  /// By rank in the group. The last hold fewer, or none, when the ranks do not divide the experts.
  FERRY_SHARED int32_t experts_on(int32_t rank) const {
    return max(0, min(experts_per_rank, experts - rank * experts_per_rank));
  }

  /// See `SlotHead::count`.
  FERRY_SHARED int32_t count_index(int32_t rank, int32_t index) const {
    return rank * (experts_per_rank + 1) + index;
  }

  /// The rows of one source are adjacent within a bin: an expert, or a whole rank.
  FERRY_SHARED int32_t bins_per_rank() const { return by_expert ? experts_per_rank : 1; }
  FERRY_SHARED int32_t bin_of(int32_t expert) const { return by_expert ? expert : rank_of(expert); }
  FERRY_SHARED int32_t local_bin_of(int32_t expert) const { return by_expert ? local_expert(expert) : 0; }

  /// A token's ring slot has this many peer indices, one for each rank of the node that the token goes to.
  FERRY_SHARED int32_t num_peers() const { return min(node_ranks, num_topk); }
  /// `first` is the index of the rank's first top-k entry among the token's sorted top-k entries on its node.
  FERRY_SHARED int32_t peer_index(int32_t rank, int32_t first) const {
    return peer_index_among(node_ranks, rank, first);
  }
  FERRY_SHARED int32_t peer_index_among(int32_t count, int32_t rank, int32_t first) const {
    return count <= num_topk ? rank : first;
  }

  /// Columns of the ids and weights that a rank of the group gets in the rank layout.
  FERRY_SHARED int32_t columns_on(int32_t rank) const { return is_map ? experts_on(rank) : num_topk; }
  FERRY_SHARED int32_t max_columns() const { return is_map ? experts_per_rank : num_topk; }
  /// The ids or weights that go with each output row of `rank`.
  FERRY_SHARED int32_t cells_per_row(int32_t rank) const { return by_expert ? 1 : columns_on(rank); }
  FERRY_SHARED int32_t local_column(TopkEntry topk_entry) const {
    return is_map ? local_expert(topk_entry.expert) : topk_entry.column;
  }
};

}  // namespace ferry
