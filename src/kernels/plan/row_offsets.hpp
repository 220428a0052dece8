// How a token's rank learns where its rows lie on the experts' ranks, so that it can read them in place, and
// does not wait for a row that was dropped. The experts' ranks send these offsets in each call that needs
// them, because sending them while planning would cost every dispatch a second round trip.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

template <class Warp>
class PeerRowOffsets {
 public:
  /// In a `low_latency` combine within one node, a rank whose header follows no fence has dropped no row, and
  /// sends no offsets.
  FERRY_WORK PeerRowOffsets(WarpContext<Warp>& ctx, const RouteView& route, bool low_latency = false)
      : ctx_(ctx), warp_(ctx.warp), route_(route), shape_(route.shape), low_latency_(low_latency) {}

  /// For all warps, which share out the ranks. Sends `offsets` to each rank that has more than `min_tokens`.
  /// No `flag` is needed if the call header is sent afterwards.
  FERRY_WORK void send(RowOffsets offsets, int32_t min_tokens, bool flag = true) {
    for (int32_t rank = warp_.num_warps() - 1 - warp_.index(); rank < shape_.node_ranks;
         rank += warp_.num_warps()) {
      if (route_.source_tokens[rank] <= min_tokens) continue;
      if (ctx_.skips && warp_.ballot(ctx_.to_skip(rank)) != 0) continue;
      for_each(warp_, bins(), [&](int32_t bin) { send_first_row(rank, bin); });
      if (warp_.lane() == 0) send_limits(rank, offsets);
      if (!flag) continue;
      warp_.release();
      delay_stores(warp_);
      if (warp_.lane() == 0) {
        warp_.signal(&ctx_.slot(rank).head->row_offsets[ctx_.node.rank].sequence, sequence(ctx_.epoch));
      }
    }
  }

  /// The same for one block, on the fast path.
  FERRY_WORK void send_from_block(RowOffsets offsets) {
    for_each_in_block(warp_, shape_.node_ranks * max(bins(), 1), [&](int32_t i) {
      const int32_t rank = small_quotient(i, max(bins(), 1));
      if (bins() > 0) send_first_row(rank, i - rank * bins());
      if (i == rank * max(bins(), 1)) send_limits(rank, offsets);
    });
  }

  /// Must precede the methods below.
  FERRY_WORK bool receive() {
    received_ = received_ || (wait_for_headers(ctx_) && await_ranks(ctx_, [&](int32_t rank) {
                                return warp_.load_flag(&of(rank).sequence) == sequence(ctx_.epoch);
                              }));
    return received_;
  }

  FERRY_WORK const RowOffsets& of(int32_t rank) const { return ctx_.own_head().row_offsets[rank]; }

  /// Whether the rank sends `DirectRows` in their place.
  FERRY_WORK bool has_direct_rows(int32_t rank) const {
    return low_latency_ && header_from(ctx_, rank).has(CallHeader::kDirect);
  }

  FERRY_WORK bool dropped(int32_t rank) const { return has_offsets(rank) && of(rank).dropped; }

  FERRY_WORK int64_t row_of(TopkEntry topk_entry) const {
    return int64_t{ctx_.own_head().first_rows[shape_.bin_of(topk_entry.expert)]} + topk_entry.position;
  }

  FERRY_WORK bool kept(TopkEntry topk_entry) const {
    const int32_t rank = shape_.rank_of(topk_entry.expert);
    return !ctx_.skipped(rank) &&
           (!has_offsets(rank) ||
            row_of(topk_entry) < of(rank).limit.of(shape_.local_expert(topk_entry.expert)));
  }

  /// Whether a token's top-k entry `index` is its first on its rank.
  FERRY_WORK bool first_on_rank(const TopkEntry* topk_entries, int32_t index) const {
    return index == 0 ||
           shape_.rank_of(topk_entries[index - 1].expert) != shape_.rank_of(topk_entries[index].expert);
  }

  /// Whether the rank whose top-k entries start at `first` has a task for the token.
  FERRY_WORK bool takes(const TopkEntry* topk_entries, int32_t first, int32_t chosen) const {
    const int32_t rank = shape_.rank_of(topk_entries[first].expert);
    if (!dropped(rank) && !ctx_.skipped(rank)) return true;
    FERRY_ROLLED
    for (int32_t i = first; i < chosen && shape_.rank_of(topk_entries[i].expert) == rank; ++i) {
      if (kept(topk_entries[i])) return true;
    }
    return false;
  }

 private:
  FERRY_WORK int32_t bins() const { return shape_.by_expert ? shape_.experts_on(ctx_.node.group_rank) : 1; }
  FERRY_WORK bool has_offsets(int32_t rank) const {
    return !low_latency_ || !header_from(ctx_, rank).has(CallHeader::kTagged | CallHeader::kDirect);
  }

  // These two are for one lane.
  FERRY_WORK void send_first_row(int32_t rank, int32_t bin) {
    ctx_.slot(rank).head->first_rows[ctx_.node.rank * shape_.bins_per_rank() + bin] =
        route_.first_rows_of(rank)[bin];
  }
  FERRY_WORK void send_limits(int32_t rank, const RowOffsets& offsets) {
    RowOffsets& theirs = ctx_.slot(rank).head->row_offsets[ctx_.node.rank];
    theirs.direct_offset = offsets.direct_offset;
    theirs.direct_stride = offsets.direct_stride;
    theirs.weights_offset = offsets.weights_offset;
    theirs.limit = route_.limit();
    theirs.dropped = route_.totals->dropped != 0;
    count_link(ctx_, rank, bins() * int64_t{4} + int64_t{sizeof(RowOffsets)});
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const RouteView& route_;
  const Shape& shape_;
  const bool low_latency_;
  bool received_ = false;
};

}  // namespace ferry
