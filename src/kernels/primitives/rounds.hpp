// The rounds of a high-throughput call: a sliding barrier among all of a node's warps.
//
// Every warp passes through every round. Closing a round never waits, and the rank's last warp to close it
// signals the node. Opening a round waits only for the one `kRoundLag` before it, so the warps rarely stand
// still. What was written in a round can thus be read `kRoundLag` rounds later, anywhere on the node, with no
// flag of its own.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

template <class Warp>
class Rounds {
 public:
  FERRY_WORK explicit Rounds(WarpContext<Warp>& ctx) : ctx_(ctx), warp_(ctx.warp) {}

  FERRY_WORK bool open(int32_t round, int32_t lag = kRoundLag) {
    // The warps take turns at the first work item of a round.
    first_work_item_ = (warp_.index() + round) % warp_.num_warps();
    if (round < lag) return true;
    const uint64_t* closed = ctx_.control(ctx_.node.rank).closed[ctx_.slot_index()];
    const uint64_t needed = sequence(ctx_.epoch, round - lag);
    return await_ranks(ctx_,
                       [&](int32_t rank) { return has_reached(warp_.load_flag(closed + rank), needed); });
  }

  /// Of a round's work items, this warp takes this one, and from there on one in every `num_warps()`.
  FERRY_WORK int32_t first_work_item() const { return first_work_item_; }

  /// The warp must have flushed its scatter or reducer. The last warp sees all that the others did, and runs
  /// `on_last`.
  template <class OnLast>
  FERRY_WORK void close(int32_t round, OnLast on_last) {
    if (!arrives_last(warp_, ctx_.state.closers + round % kRoundLag, warp_.num_warps())) return;
    on_last();
    const int32_t me = ctx_.node.rank;
    signal_all(
        ctx_, [&](int32_t rank) { return ctx_.control(rank).closed[ctx_.slot_index()] + me; },
        sequence(ctx_.epoch, round));
    warp_.wake_peers();
  }

 private:
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  int32_t first_work_item_ = 0;
};

}  // namespace ferry
