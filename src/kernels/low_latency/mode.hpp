// How the ranks choose the mode of a call, with no agreement between their hosts. Each rank's header says
// that its small batch is ready, or that it falls back. Every rank gets every header, so all come to the same
// conclusion: if one falls back, all run the call in high-throughput mode, wholly in its receive half.
//
// The classes of this folder take a `Remote` type for their part on other nodes: `NoRemote`, or one from
// internode/low_latency_dispatch.hpp or internode/low_latency_combine.hpp.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

enum class Mode { kFailed, kHighThroughput, kLowLatency };

/// For a group of one node.
struct NoRemote {
  static constexpr bool kAcross = false;

  template <class... Unused>
  FERRY_WORK explicit NoRemote(const Unused&... /*unused*/) {}
  static FERRY_WORK void complete() {}
};

/// For one warp: awaits the node's headers, and adds to each rank's `wait_ns` how long its own took.
template <class Warp>
FERRY_WORK bool time_headers(WarpContext<Warp>& ctx, int64_t* wait_ns, int64_t start) {
  static_assert(kMaxNodeRanks <= 128);
  uint64_t low = 0;  // With `high`, the ranks that this lane has timed.
  uint64_t high = 0;
  return await_ranks<true>(
      ctx,
      [&](int32_t rank) {
        const uint64_t bit = uint64_t{1} << rank % 64;
        if (((rank < 64 ? low : high) & bit) != 0) return true;
        if (!has_header_from(ctx, rank)) return false;
        rank < 64 ? low |= bit : high |= bit;
        wait_ns[ctx.group_rank(rank)] += ctx.warp.now_ns() - start;
        return true;
      },
      Wait::kForHeader);
}

/// For all warps, whether or not they are `ok` so far. One warp of each block calls `on_ready(source,
/// tokens)` for each rank that is ready, which returns whether that number is in range. The block's barrier
/// passes the warp's acquire on.
template <class Warp, class Remote, class OnReady>
FERRY_WORK Mode agree_on_mode(WarpContext<Warp>& ctx, Remote& remote, int64_t* wait_ns, bool ok,
                              OnReady on_ready) {
  Warp& warp = ctx.warp;
  const bool times = wait_ns != nullptr && warp.index() == 0;
  const int64_t start = times ? warp.now_ns() : 0;
  ok = ok && (!times || time_headers(ctx, wait_ns, start));
  bool all_ready = true;
  int32_t suspect = kNobody;
  const auto on_header = [&](int32_t source, int32_t ready_tokens) {
    all_ready = all_ready && ready_tokens >= 0;
    if (ready_tokens >= 0 && !on_ready(source, ready_tokens) && !ctx.excluded(source)) suspect = source;
  };
  if constexpr (Remote::kAcross) {
    ok = ok && remote.receive_headers(on_header, times ? wait_ns : nullptr, start) &&
         fail_if_any(ctx, suspect);
  } else {
    ok = ok && (warp.warp_in_block() != 0 || wait_for_headers(ctx, on_header));
  }
  if (warp.sync_block(ok && all_ready)) return Mode::kLowLatency;
  return warp.sync_block(ok) ? Mode::kHighThroughput : Mode::kFailed;
}

/// How far a step has come on the paths that gave up, so that the next one goes on from there.
struct StepProgress {
  bool sent = false;
  bool left_last = false;  ///< Whether only the last warp's work remains, and this warp is that one.
  uint64_t arrivals = 0;   ///< See `WarpContext`.
};

/// Ends the receive half of a low-latency call, for all warps. The last runs `on_success` if all went well,
/// and otherwise `poison`.
template <class Warp, class Remote, class OnSuccess, class Poison>
FERRY_WORK void end_low_latency(WarpContext<Warp>& ctx, Remote& remote, bool await_readers, bool left_last,
                                OnSuccess on_success, Poison poison) {
  if (!leave_step(ctx, left_last)) return;
  if (ctx.skips) fail_if_overtaken(ctx);
  // Nobody awaits the tagged data of a rank that is skipped.
  const After after = Remote::kAcross || ctx.skips ? After::kLoadsAndStores : After::kLoads;
  if (!has_failed(ctx) && free_slot(ctx, await_readers, after)) {
    on_success();
    remote.complete();
  }
  if (report_failure(ctx)) poison();
}

}  // namespace ferry
