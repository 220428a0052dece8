// How a token's rank learns where its rows lie on the experts' ranks, so that it can read them in place, and
// does not wait for a row that was dropped. The experts' ranks send these offsets in each call that needs
// them, because sending them while planning would cost every dispatch a second round trip.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

template <class Warp>
class PeerRowOffsets {
 public:
  FERRY_WORK PeerRowOffsets(WarpContext<Warp>& ctx, const RouteView& route)
      : ctx_(ctx), warp_(ctx.warp), route_(route), shape_(route.shape) {}

  /// For all warps, which share out the ranks. Sends `offsets` to each rank that has more than `min_tokens`.
  /// No `flag` is needed if the call header is sent afterwards.
  FERRY_WORK void send(RowOffsets offsets, int32_t min_tokens, bool flag = true) {
    const int32_t me = ctx_.node.rank;
    const int32_t bins = shape_.by_expert ? shape_.experts_on(ctx_.node.group_rank) : 1;
    for (int32_t rank = warp_.num_warps() - 1 - warp_.index(); rank < shape_.node_ranks;
         rank += warp_.num_warps()) {
      if (route_.source_tokens[rank] <= min_tokens) continue;
      if (ctx_.skips && warp_.ballot(ctx_.to_skip(rank)) != 0) continue;
      SlotHead& head = *ctx_.slot(rank).head;
      for_each(warp_, bins, [&](int32_t bin) {
        head.first_rows[me * shape_.bins_per_rank() + bin] = route_.first_rows_of(rank)[bin];
      });
      RowOffsets& theirs = head.row_offsets[me];
      if (warp_.lane() == 0) {
        theirs.direct_offset = offsets.direct_offset;
        theirs.direct_stride = offsets.direct_stride;
        theirs.weights_offset = offsets.weights_offset;
        theirs.limit = route_.limit();
        theirs.dropped = route_.totals->dropped != 0;
        count_link(ctx_, rank, bins * int64_t{4} + int64_t{sizeof(RowOffsets)});
      }
      if (!flag) continue;
      warp_.release();
      if (warp_.lane() == 0) warp_.signal(&theirs.sequence, sequence(ctx_.epoch));
    }
  }

  /// Must precede the methods below.
  FERRY_WORK bool receive() {
    received_ = received_ || (wait_for_headers(ctx_) && await_ranks(ctx_, [&](int32_t rank) {
                                return warp_.load_flag(&of(rank).sequence) == sequence(ctx_.epoch);
                              }));
    return received_;
  }

  FERRY_WORK void prefetch() const {
    warp_.prefetch(ctx_.own_head().row_offsets, shape_.node_ranks * int32_t{sizeof(RowOffsets)} + 127);
    warp_.prefetch(ctx_.own_head().first_rows, shape_.node_ranks * shape_.bins_per_rank() * 4 + 127);
  }

  FERRY_WORK const RowOffsets& of(int32_t rank) const { return ctx_.own_head().row_offsets[rank]; }

  FERRY_WORK int64_t row_of(TopkEntry topk_entry) const {
    return int64_t{ctx_.own_head().first_rows[shape_.bin_of(topk_entry.expert)]} + topk_entry.position;
  }

  FERRY_WORK bool kept(TopkEntry topk_entry) const {
    const int32_t rank = shape_.rank_of(topk_entry.expert);
    return !ctx_.skipped(rank) &&
           row_of(topk_entry) < of(rank).limit.of(shape_.local_expert(topk_entry.expert));
  }

  /// Whether a token's top-k entry `index` is its first on its rank.
  FERRY_WORK bool first_on_rank(const TopkEntry* topk_entries, int32_t index) const {
    return index == 0 ||
           shape_.rank_of(topk_entries[index - 1].expert) != shape_.rank_of(topk_entries[index].expert);
  }

  /// Whether the rank whose top-k entries start at `first` has a task for the token.
  FERRY_WORK bool takes(const TopkEntry* topk_entries, int32_t first, int32_t chosen) const {
    const int32_t rank = shape_.rank_of(topk_entries[first].expert);
    if (!of(rank).dropped && !ctx_.skipped(rank)) return true;
    FERRY_ROLLED
    for (int32_t i = first; i < chosen && shape_.rank_of(topk_entries[i].expert) == rank; ++i) {
      if (kept(topk_entries[i])) return true;
    }
    return false;
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const RouteView& route_;
  const Shape& shape_;
  bool received_ = false;
};

}  // namespace ferry
