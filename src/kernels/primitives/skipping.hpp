// How low-latency calls go on without a silent rank, where no host can regroup: in a graph.
//
// A warp marks the silent rank in the windows of its node, and marks all ranks in the silent one's. A skipped
// rank is neither waited for nor written to, sends no tokens, and adds nothing to a sum. This lasts until the
// ranks regroup.
//
// Within one node, the rank that times out knows who is silent. Across nodes it may have waited for a relay
// that was waiting itself. So there it only tells its host, and waits on until the hosts have named the rank:
// see src/fault/failure_detector.hpp. They also name a silent rank that all have masked, before the timeout.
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

template <class Context>
FERRY_WORK void mark_to_skip(Context& ctx, int32_t position) {
  auto& warp = ctx.warp;
  if (position < ctx.node.ranks) {
    // A late relay that has passed over a rank must then see its own mark, and hand no inbox back.
    uint64_t* theirs = ctx.control(position).to_skip;
    warp.signal(theirs + position, 1);
    warp.release();
    for_each(warp, ctx.node.group_ranks, [&](int32_t other) {
      if (!ctx.excluded(other)) warp.signal(theirs + other, 1);
    });
  }
  for_each(warp, ctx.node.ranks, [&](int32_t other) {
    if (ctx.excluded(other)) return;
    warp.signal(ctx.control(other).to_skip + position, 1);
    warp.signal(&ctx.control(other).any_to_skip, 1);
  });
}

/// Of the first `positions`, skips those for which `silent(position)` holds in lane `position % kLanes`.
template <class Warp, class Silent>
FERRY_WORK void skip_ranks(WarpContext<Warp>& ctx, int32_t positions, Silent silent) {
  auto& warp = ctx.warp;
  FERRY_ROLLED
  for (int32_t base = 0; base < positions; base += Warp::kLanes) {
    uint32_t lanes = warp.ballot(base + warp.lane() < positions && silent(base + warp.lane()));
    FERRY_ROLLED
    for (; lanes != 0; lanes &= lanes - 1) mark_to_skip(ctx, base + lowest_bit(lanes));
  }
  warp.wake_peers();
  // A rank that has only just come may have missed this, and still write rows. No slot is used again before
  // this rank has finished the call, so it gives those writes the time to land. The other nodes wait for
  // this rank meanwhile, and so hear of the silent one from their hosts.
  constexpr int64_t kDrainNs = 100'000'000;
  for (const int64_t start = warp.now_ns(); warp.ballot(warp.now_ns() - start < kDrainNs) != 0;) {
    warp.idle(~0U);
  }
}

/// Skips the ranks that the hosts have found silent, and returns their number.
template <class Context>
FERRY_WORK uint32_t skip_named_ranks(Context& ctx) {
  auto& warp = ctx.warp;
  const uint64_t* words = ctx.node.report->silent;
  int32_t bits = 0;
  for_each(warp, ceil_div(ctx.node.group_ranks, 32),
           [&](int32_t word) { bits += count_bits(static_cast<uint32_t>(warp.load_flag(words + word))); });
  const auto count = static_cast<uint32_t>(total(warp, bits));
  if (warp.ballot(warp.load_flag(&ctx.state.silent_ranks) < count) == 0) return count;
  skip_ranks(ctx, ctx.node.group_ranks, [&](int32_t position) {
    const int32_t rank = ctx.group_rank(position);
    return (warp.load_flag(words + rank / 32) >> rank % 32 & 1) != 0;
  });
  warp.signal(&ctx.state.silent_ranks, count);
  return count;
}

/// Tells the host that this rank is not the silent one. A lane's `peer` is awaited over the network.
template <class Context>
FERRY_WORK void say_waiting(Context& ctx, int32_t peer) {
  auto& warp = ctx.warp;
  Report& report = *ctx.node.report;
  const uint64_t ticks = warp.load_flag(&report.running_ticks);
  if (peer != kNobody) warp.signal(&report.awaited, Report::stamp(ticks, ctx.group_rank(peer)));
  if (warp.lane() != 0) return;
  warp.signal(&report.waiting_epoch, ctx.epoch);
  warp.signal(&report.waiting, Report::stamp(ticks, 0));
}

template <class Context>
FERRY_WORK void say_overdue(Context& ctx, uint32_t known_silent) {
  Report& report = *ctx.node.report;
  if (ctx.warp.lane() != 0) return;
  ctx.warp.signal(&report.overdue, Report::stamp(ctx.warp.load_flag(&report.running_ticks), known_silent));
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
  const int32_t positions = ctx.node.group_ranks;
  return !ctx.any_position(positions, marked) || fail_suspecting(ctx, Failure::kSkipped, marked, positions);
}

/// For the last warp: fails the call if the others began to skip this rank while it was reading their rows.
template <class Context>
FERRY_WORK void fail_if_overtaken(Context& ctx) {
  const int32_t me = ctx.node.rank;
  const auto was_read = [&](int32_t rank) { return rank != me && !ctx.excluded(rank) && !ctx.skipped(rank); };
  if (ctx.warp.ballot(ctx.left_out()) != 0 && ctx.any_position(ctx.node.group_ranks, was_read)) {
    fail(ctx, Failure::kSkipped, me);
  }
}

/// For one lane of the first warp, while no other warp asks: leaves the rank out of this call, if it is to be
/// skipped. Returns whether so.
template <class Context>
FERRY_WORK bool decide_skip(Context& ctx, int32_t position) {
  if (!ctx.to_skip(position)) return false;
  ctx.warp.signal(ctx.state.skipped + position, 1);
  ctx.node.skipped[ctx.group_rank(position)] = true;
  return true;
}

/// For the first warp, once each rank has sent its header or is to be skipped. It decides for all warps,
/// since a header or an order to skip could come between their looks.
template <class Context>
FERRY_WORK void decide_skips(Context& ctx) {
  auto& warp = ctx.warp;
  for_each(warp, ctx.node.ranks, [&](int32_t rank) { decide_skip(ctx, rank); });
  warp.release();
  if (warp.lane() == 0) warp.signal(&ctx.state.decided, ctx.epoch);
  warp.wake_peers();
}

}  // namespace ferry
