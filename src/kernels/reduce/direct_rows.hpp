// Sends and loads `DirectRows`, with which a low-latency combine tells the tokens' ranks where to read its
// rows.
#pragma once

#include "kernels/primitives/headers.hpp"

namespace ferry {

/// For one lane: those of an expert's bin. They may be of an earlier call.
template <class Warp>
FERRY_WORK DirectRows load_direct_rows(const WarpContext<Warp>& ctx, const Shape& shape, int32_t expert) {
  const int32_t index = shape.local_bin_of(expert) * shape.ranks + shape.rank_of(expert);
  return ctx.warp.load_atomic(
      static_cast<const DirectRows*>(ctx.own_head().direct_rows + min(index, DirectRows::kMaxBins - 1)));
}

/// Both methods are for the whole of one block.
template <class Warp>
class DirectRowsSender {
 public:
  FERRY_WORK DirectRowsSender(WarpContext<Warp>& ctx, const CombineCall& call)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        bins_(call.route.shape.bins_per_rank()),
        own_(warp_.warp_in_block() * Warp::kLanes + warp_.lane()) {}

  /// Starts a load, which is on its way while the block learns whether the slot is free.
  FERRY_WORK void start() {
    if (own_ < ctx_.node.ranks * bins_) first_row_ = call_.route.first_rows[own_];
  }

  /// Sends the header too.
  FERRY_WORK void send(uint64_t signature, int32_t header_bits) {
    if (warp_.warp_in_block() == 0) send_direct_header(ctx_, signature, header_bits);
    for_each_in_block(warp_, ctx_.node.ranks * bins_, [&](int32_t i) {
      const int32_t rank = small_quotient(i, bins_);
      const int32_t row = i == own_ ? first_row_ : call_.route.first_rows[i];
      if (ctx_.excluded(rank)) return;
      warp_.store_atomic(
          ctx_.slot(rank).head->direct_rows + (i - rank * bins_) * ctx_.node.ranks + ctx_.node.rank,
          {call_.direct_offset + row * call_.input_stride,
           sequence(ctx_.epoch, static_cast<int32_t>(call_.input_stride))});
      count_link(ctx_, rank, sizeof(DirectRows));
    });
    warp_.wake_peers();
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const CombineCall& call_;
  const int32_t bins_;  ///< Of each rank.
  const int32_t own_;   ///< This lane's index in the block.
  int32_t first_row_ = 0;
};

}  // namespace ferry
