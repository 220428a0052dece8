// Keeps the ranks of a dispatch near the same token while they read each other's send buffers. Several ranks
// read each row, and it leaves its owner's memory only once if they all find it in L2.
//
// No result depends on this, so its flags follow no fence, and a warp waits only briefly. Ranks whose loads
// differ by much therefore go their own ways.
#pragma once

#include "kernels/primitives/waits.hpp"

namespace ferry {

template <class Warp>
class Pacing {
 public:
  /// A rank runs at most `lead` tokens ahead of the others, which all begin at the token `first`.
  FERRY_WORK Pacing(WarpContext<Warp>& ctx, int32_t first, int32_t lead)
      : ctx_(ctx), warp_(ctx.warp), first_(first), lead_(lead), limit_(first + lead) {}

  /// Collective, before the warp reads a batch that begins at this token.
  FERRY_WORK void reach(int32_t token) {
    tell_peers(token);
    polls_ = min(polls_ + kPollsPerBatch, int32_t{kMaxPolls});
    for (; token > limit_ && polls_ > 0; --polls_) {
      limit_ = slowest_peer(token) + lead_;
      if (token > limit_) warp_.idle(1);
    }
  }

  /// Collective. The first warp speaks for its rank.
  FERRY_WORK void tell_peers(int32_t token) {
    if (warp_.index() != 0) return;
    ctx_.for_each_present([&](int32_t rank) {
      warp_.signal(ctx_.slot(rank).head->reading_at + ctx_.node.rank, sequence(ctx_.epoch, token));
    });
  }

 private:
  // A warp earns the polls that it may spend on waiting.
  static constexpr int32_t kPollsPerBatch = 10;
  static constexpr int32_t kMaxPolls = 32;

  /// The token that it has reached, if that is before `token`.
  FERRY_WORK int32_t slowest_peer(int32_t token) const {
    for_each(warp_, ctx_.node.ranks, [&](int32_t rank) {
      const uint64_t seen = warp_.load_flag(ctx_.own_head().reading_at + rank);
      if (rank == ctx_.node.rank || ctx_.excluded(rank)) return;
      token = min(token, max(first_, is_of(seen, ctx_.epoch) ? step_of(seen) : 0));
    });
    return -maximum(warp_, -token);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const int32_t first_;
  const int32_t lead_;
  int32_t limit_;
  int32_t polls_ = kMaxPolls;
};

}  // namespace ferry
