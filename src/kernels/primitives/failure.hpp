// How a kernel fails without a trap. A warp that gives up writes an error word into its own window, which
// ends the waits of the rank's other warps. The last warp of the step passes it on to the peers and to the
// host, where src/fault finds out which rank is at fault.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// `suspect` is a rank of the group, or `kNobody`.
template <class Context>
FERRY_WORK void record_error(Context& ctx, uint64_t error_word, int32_t suspect) {
  Control& own = ctx.control(ctx.node.rank);
  if (suspect != kNobody) ctx.warp.signal(own.suspects + suspect, 1);
  ctx.warp.signal(&own.error_word, error_word);
  ctx.warp.signal(&ctx.state.failed, 1);
}

/// Ends the call, and suspects the rank at `position`, if any. Returns false, for the caller to pass on.
template <class Context>
FERRY_WORK bool fail(Context& ctx, Failure failure, int32_t position) {
  record_error(ctx, make_error_word(failure, ctx.node.group_rank),
               position == kNobody ? kNobody : ctx.group_rank(position));
  return false;
}

/// The same, with each rank for which `is_suspect(position)` holds: of this node, or of the first
/// `positions`.
template <class Context, class IsSuspect>
FERRY_WORK bool fail_suspecting(Context& ctx, Failure failure, IsSuspect is_suspect, int32_t positions = 0) {
  for_each(ctx.warp, positions > 0 ? positions : ctx.node.ranks, [&](int32_t rank) {
    if (is_suspect(rank)) ctx.warp.signal(ctx.control(ctx.node.rank).suspects + ctx.group_rank(rank), 1);
  });
  return fail(ctx, failure, kNobody);
}

/// Ends the call if any lane has a `suspect`. Returns true if none has.
template <class Context>
FERRY_WORK bool fail_if_any(Context& ctx, int32_t suspect, Failure failure = Failure::kCorrupt) {
  const uint32_t lanes = ctx.warp.ballot(suspect != kNobody);
  return lanes == 0 || fail(ctx, failure, ctx.warp.shuffle(suspect, lowest_bit(lanes)));
}

/// Whether a warp of this rank has given up.
template <class Context>
FERRY_WORK bool has_failed(Context& ctx) {
  ctx.warp.sync();
  return ctx.warp.ballot(ctx.warp.load_flag(&ctx.state.failed) != 0) != 0;
}

/// Gives up, and returns true, if the window holds an error word. A peer may have written it.
template <class Context>
FERRY_WORK bool sees_error(Context& ctx) {
  if (ctx.warp.ballot(ctx.warp.load_flag(&ctx.control(ctx.node.rank).error_word) != 0) == 0) return false;
  ctx.warp.signal(&ctx.state.failed, 1);
  return true;
}

/// The same for the abort word, by which the host ends all waits.
template <class Context>
FERRY_WORK bool sees_abort(Context& ctx) {
  const uint64_t abort_word = ctx.warp.shuffle(ctx.warp.load_flag(&ctx.node.report->abort_word), 0);
  if (abort_word != 0) record_error(ctx, error_word_in(abort_word), suspect_in(abort_word));
  return abort_word != 0;
}

/// For the last warp of a step: returns whether the call has failed. If so it tells the host, and passes an
/// error word that is new to this node on to the peers, which then suspect the same ranks.
template <class Context>
FERRY_WORK bool report_failure(Context& ctx) {
  auto& warp = ctx.warp;
  const Node& node = ctx.node;
  if (!has_failed(ctx)) return false;
  if (warp.ballot(warp.load_flag(&node.report->error_word) != 0) != 0) return true;
  const Control& own = ctx.control(node.rank);
  const uint64_t error_word = warp.shuffle(warp.load_flag(&own.error_word), 0);
  warp.acquire();
  const int32_t reporter = ctx.position_of(reporter_of(error_word));
  // Each rank's own host ends a call for a regrouping, so that no earlier call is lost to it.
  const bool is_new =
      (reporter == node.rank || reporter >= node.ranks) && failure_of(error_word) != Failure::kRegrouping;
  FERRY_ROLLED
  for (int32_t rank = 0; rank < node.group_ranks; ++rank) {
    if (warp.ballot(warp.load_flag(own.suspects + rank) != 0) == 0) continue;
    if (warp.lane() == 0) node.report->suspects[rank] = true;
    if (is_new) {
      ctx.for_each_present([&](int32_t peer) { warp.signal(ctx.control(peer).suspects + rank, 1); });
    }
  }
  if (warp.lane() == 0) {
    node.report->failed_epoch = ctx.epoch;
    *node.status = 1;
  }
  warp.release();
  if (is_new) {
    ctx.for_each_present([&](int32_t peer) { warp.signal(&ctx.control(peer).error_word, error_word); });
  }
  if (warp.lane() == 0) warp.signal(&node.report->error_word, error_word);
  warp.wake_peers();
  return true;
}

}  // namespace ferry
