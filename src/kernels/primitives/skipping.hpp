// How the low-latency calls of one node go on without a silent rank, where no host can regroup: in a graph.
//
// The rank that times out tells all ranks to skip the silent one, and that one to skip them all. A skipped
// rank is neither waited for nor written to, sends no tokens, and adds nothing to a sum. This lasts until the
// ranks regroup.
#pragma once

#include "kernels/primitives/failure.hpp"

namespace ferry {

/// For one lane: whether a rank is silent because it has itself been waiting for another. It then gets a
/// second timeout.
template <class Context>
FERRY_WORK bool held_up(Context& ctx, int32_t rank) {
  const uint64_t epoch = ctx.warp.load_flag(ctx.control(ctx.node.rank).held_up + rank);
  return epoch != 0 && epoch + 2 * kSlots >= ctx.epoch;
}

template <class Context>
FERRY_WORK void say_held_up(Context& ctx) {
  ctx.for_each_present(
      [&](int32_t rank) { ctx.warp.signal(ctx.control(rank).held_up + ctx.node.rank, ctx.epoch); });
}

template <class Context, class Silent>
FERRY_WORK void skip_ranks(Context& ctx, Silent silent) {
  auto& warp = ctx.warp;
  FERRY_ROLLED
  for (int32_t rank = 0; rank < ctx.node.ranks; ++rank) {
    if (!ctx.any_rank([&](int32_t each) { return each == rank && silent(rank); })) continue;
    for_each(warp, ctx.node.ranks, [&](int32_t other) {
      if (ctx.excluded(other)) return;
      warp.signal(ctx.control(other).to_skip + rank, 1);
      warp.signal(ctx.control(rank).to_skip + other, 1);
      warp.signal(&ctx.control(other).any_to_skip, 1);
    });
  }
  warp.wake_peers();
  // A rank that has only just come may have missed this, and still write rows. No slot is used again before
  // this rank has finished the call, so it gives those writes the time to land.
  constexpr int64_t kDrainNs = 100'000'000;
  for (const int64_t start = warp.now_ns(); warp.ballot(warp.now_ns() - start < kDrainNs) != 0;) {
    warp.idle(~0U);
  }
}

/// For a call that cannot skip ranks: returns false, and fails, if it would have to.
template <class Context>
FERRY_WORK bool none_to_skip(Context& ctx) {
  const uint64_t* marks = ctx.control(ctx.node.rank).to_skip;
  // A rank that the others skip has marks for them all, but is alone at fault.
  const auto marked = [&](int32_t rank) {
    const bool own = ctx.warp.load_flag(marks + ctx.node.rank) != 0;
    return own ? rank == ctx.node.rank : ctx.warp.load_flag(marks + rank) != 0;
  };
  return !ctx.any_rank(marked) || fail_suspecting(ctx, Failure::kSkipped, marked);
}

/// For the last warp: fails the call if the others began to skip this rank while it was reading their rows.
template <class Context>
FERRY_WORK void fail_if_overtaken(Context& ctx) {
  const int32_t me = ctx.node.rank;
  const uint64_t* own_mark = ctx.control(me).to_skip + me;
  const auto was_read = [&](int32_t rank) { return rank != me && !ctx.excluded(rank) && !ctx.skipped(rank); };
  if (ctx.warp.ballot(ctx.warp.load_flag(own_mark) != 0) != 0 && ctx.any_rank(was_read)) {
    fail(ctx, Failure::kSkipped, me);
  }
}

/// For the first warp, once each rank has sent its header or is to be skipped. It decides for all warps,
/// since a header or an order to skip could come between their looks.
template <class Context>
FERRY_WORK void decide_skips(Context& ctx) {
  auto& warp = ctx.warp;
  for_each(warp, ctx.node.ranks, [&](int32_t rank) {
    if (!ctx.to_skip(rank)) return;
    warp.signal(ctx.state.skipped + rank, 1);
    ctx.node.skipped[rank] = true;
  });
  warp.release();
  if (warp.lane() == 0) warp.signal(&ctx.state.decided, ctx.epoch);
  warp.wake_peers();
}

}  // namespace ferry
