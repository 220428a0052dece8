// Flags and bounded waits.
//
// Whatever crosses ranks follows one pattern. The writer stores data, calls `release()` and signals a flag.
// The reader sees the flag, calls `acquire()` and loads the data. Memory is handed back in the same way. Each
// flag has one writer at a time, so no atomic operation crosses ranks.
//
// Every wait passes its time in `idle`, which watches the clock, the error word and the host's abort word.
#pragma once

#include "kernels/primitives/skipping.hpp"
#include "kernels/primitives/statistics.hpp"

namespace ferry {

/// Across nodes, a rank may be silent only because it is waiting itself. So a wait that can have a deeper
/// cause lasts longer, by this many fourths of the timeout, and the error word of that cause comes first.
enum class Wait { kForHeader = 0, kForNetwork = 1, kForNode = 2, kForOwnWarps };

/// The state of one wait. Times are in the ticks of `Report`.
struct Deadline {
  uint32_t polls = 0;
  uint32_t since = 0;
  uint32_t host_read_at = 0;  ///< When the host's abort word and clock were last read.
  uint32_t host_since = 0;    ///< What that clock showed the first time.
  uint32_t silent = 0;        ///< The ranks that the hosts had found silent when the wait began.
};

enum class WaitResult { kContinue, kTimedOut, kFailed };

/// Time in which this rank's process was stopped does not count, since its peers may have been stopped too.
template <class Context>
FERRY_WORK bool has_timed_out(Context& ctx, Deadline& deadline, Wait wait, int64_t extra_ns = 0) {
  const Node& node = ctx.node;
  const auto host_now =
      static_cast<uint32_t>(ctx.warp.shuffle(ctx.warp.load_flag(&node.report->running_ticks), 0));
  if (deadline.host_since == 0) deadline.host_since = host_now;
  // Another warp of this rank may itself be waiting for a peer, and gets the time to name it.
  const int64_t limit = Report::ticks_in(
      wait == Wait::kForOwnWarps
          ? 3 * node.timeout_ns + 1'000'000'000
          : node.timeout_ns + extra_ns + (node.across() ? node.timeout_ns / 4 * static_cast<int>(wait) : 0));
  const int64_t waited = deadline.host_read_at - deadline.since;
  return waited > limit && (host_now == 0 || host_now - deadline.host_since > limit ||
                            waited - limit > Report::ticks_in(node.longest_stop_ns));
}

struct CheckedDeadline {
  Deadline deadline;
  bool timed_out;
};

/// Inlined in every wait, this would be a third of the kernels across nodes. It takes copies, so that the
/// caller's values can stay in registers.
template <class Warp>
FERRY_OUT_OF_LINE CheckedDeadline check_skipping(WarpArgument<Warp> warp, const Node& node, uint64_t epoch,
                                                 Deadline deadline, Wait wait, int32_t peer) {
  WarpContext<Warp> ctx(warp, node, {});
  ctx.epoch = epoch;
  ctx.skips = true;
  if (const uint32_t silent = skip_named_ranks(ctx); silent != deadline.silent) {
    return {{deadline.polls, 0, 0, 0, silent}, false};
  }
  if (wait != Wait::kForOwnWarps) say_waiting(ctx, wait == Wait::kForNetwork ? peer : kNobody);
  if (!node.across() && deadline.host_read_at - deadline.since > Report::ticks_in(node.timeout_ns / 2)) {
    say_held_up(ctx);
  }
  bool timed_out = has_timed_out(ctx, deadline, wait);
  if (timed_out && node.across() && wait != Wait::kForOwnWarps) {
    say_overdue(ctx, deadline.silent);
    // The hosts take up to three fourths of the timeout, or 1.5 s.
    timed_out = has_timed_out(ctx, deadline, wait, node.timeout_ns + 2'000'000'000);
  }
  return {deadline, timed_out};
}

/// `has_timed_out` for a call that may skip ranks. The wait begins anew whenever the hosts name one.
template <class Warp>
FERRY_WORK bool has_timed_out_skipping(WarpContext<Warp>& ctx, Deadline& deadline, Wait wait, int32_t peer) {
  const CheckedDeadline checked = check_skipping<Warp>(ctx.warp, ctx.node, ctx.epoch, deadline, wait, peer);
  deadline = checked.deadline;
  return checked.timed_out;
}

/// Lets time pass after a poll that was in vain. A lane may name the `peer` that it waits for.
template <class Warp>
FERRY_WORK WaitResult idle(WarpContext<Warp>& ctx, Deadline& deadline, Wait wait, int32_t peer = kNobody) {
  // Reads of host memory are rare, because those of all warps queue up.
  constexpr uint32_t kTicksPerHostRead = 10;
  Warp& warp = ctx.warp;
  if (++deadline.polls % Warp::kPollsPerCheck == 0) {
    if (sees_error(ctx)) return WaitResult::kFailed;
    const uint32_t now = warp.shuffle(static_cast<uint32_t>(Report::ticks_in(warp.now_ns())), 0);
    if (deadline.since == 0) deadline.since = deadline.host_read_at = now;
    if (now - deadline.host_read_at >= kTicksPerHostRead) {
      deadline.host_read_at = now;
      if (sees_abort(ctx)) return WaitResult::kFailed;
      if (ctx.skips ? has_timed_out_skipping(ctx, deadline, wait, peer)
                    : has_timed_out(ctx, deadline, wait)) {
        return WaitResult::kTimedOut;
      }
    }
  }
  warp.idle(deadline.polls);
  return WaitResult::kContinue;
}

/// Like `idle`, but a timeout ends the call with this `failure`, which has no suspect.
template <class Context>
FERRY_WORK bool idle_or_fail(Context& ctx, Deadline& deadline, Wait wait, Failure failure) {
  const WaitResult result = idle(ctx, deadline, wait);
  return result == WaitResult::kContinue || (result == WaitResult::kTimedOut && fail(ctx, failure, kNobody));
}

/// Lets time pass after a poll in which some lane found its `peer` missing.
template <class Context>
FERRY_WORK bool idle_for(Context& ctx, Deadline& deadline, int32_t peer, Wait wait = Wait::kForNode) {
  const uint32_t waiting = ctx.warp.ballot(peer != kNobody && peer != ctx.node.rank);
  if (waiting == 0) return idle_or_fail(ctx, deadline, Wait::kForOwnWarps, Failure::kStalled);
  const WaitResult result = idle(ctx, deadline, wait, peer);
  if (result != WaitResult::kTimedOut) return result == WaitResult::kContinue;
  return fail(ctx, Failure::kTimeout, ctx.warp.shuffle(peer, lowest_bit(waiting)));
}

/// Releases, and then signals `flag_of(rank)` for every rank of the node.
template <class Context, class FlagOf>
FERRY_WORK void signal_all(Context& ctx, FlagOf flag_of, uint64_t value) {
  ctx.warp.release();
  delay_stores(ctx.warp);
  ctx.for_each_present([&](int32_t rank) {
    ctx.warp.signal(flag_of(rank), value);
    count_link(ctx, rank, sizeof value);
  });
}

/// Waits until `arrived(rank)` holds for every rank of the node. `kTimed` adds the wait for each rank to the
/// statistics, unless it is over within a few polls.
template <bool kTimed = false, class Warp, class Arrived>
FERRY_WORK bool await_ranks(WarpContext<Warp>& ctx, Arrived arrived, Wait wait = Wait::kForNode) {
  const auto missing = [&](int32_t rank) {
    return !arrived(rank) && !ctx.excluded(rank) && !ctx.to_skip(rank);
  };
  bool second_timeout = false;
  for (Deadline deadline;;) {
    const bool any = ctx.any_rank(missing);
    if (kTimed &&
        (any ? (deadline.polls + 1) % Warp::kPollsPerCheck == 0 : deadline.polls >= Warp::kPollsPerCheck)) {
      for_each(ctx.warp, ctx.node.ranks, [&](int32_t rank) { time_wait(ctx, rank, missing(rank)); });
    }
    if (!any) break;
    const WaitResult result = idle(ctx, deadline, wait);
    const bool waits_for_itself = result == WaitResult::kTimedOut && ctx.any_rank([&](int32_t rank) {
      return rank == ctx.node.rank && missing(rank);
    });
    if (waits_for_itself && wait != Wait::kForOwnWarps) {
      // Another block of this rank is held up, and knows why.
      wait = Wait::kForOwnWarps;
    } else if (ctx.skips && !ctx.node.across() && result == WaitResult::kTimedOut && !waits_for_itself) {
      skip_ranks(ctx, ctx.node.ranks,
                 [&](int32_t rank) { return missing(rank) && (second_timeout || !held_up(ctx, rank)); });
      second_timeout = true;
      deadline = {};
    } else if (result != WaitResult::kContinue) {
      return result == WaitResult::kTimedOut && fail_suspecting(ctx, Failure::kTimeout, missing);
    }
  }
  ctx.warp.acquire();
  return true;
}

/// Waits until each lane's flag, where it has one, holds its value. `peer` is the flag's writer.
template <class Context>
FERRY_WORK bool await_flags(Context& ctx, const uint64_t* flag, uint64_t value, int32_t peer) {
  for (Deadline deadline;;) {
    const bool missing = flag != nullptr && ctx.warp.load_flag(flag) != value;
    if (ctx.warp.ballot(missing) == 0) break;
    if (!idle_for(ctx, deadline, missing ? peer : kNobody)) return false;
  }
  ctx.warp.acquire();
  return true;
}

/// Waits until the collective `ready()` holds, for what this rank's other kernels write.
template <class Context, class Ready>
FERRY_WORK bool await_experts(Context& ctx, Ready ready) {
  for (Deadline deadline; !ready();) {
    if (!idle_or_fail(ctx, deadline, Wait::kForHeader, Failure::kUnready)) return false;
  }
  ctx.warp.acquire();
  return true;
}

/// Waits until the collective `ready()` holds, for what this rank's other warps write.
template <class Context, class Ready>
FERRY_WORK bool await_own_warps(Context& ctx, Ready ready) {
  for (Deadline deadline; !ready();) {
    if (!idle_or_fail(ctx, deadline, Wait::kForOwnWarps, Failure::kStalled)) return false;
  }
  ctx.warp.acquire();
  return true;
}

/// Waits for all of this rank's warps, and sees what they wrote.
template <class Context>
FERRY_WORK bool grid_barrier(Context& ctx) {
  auto& warp = ctx.warp;
  ctx.arrivals += warp.num_warps();
  warp.sync();
  if (warp.lane() == 0) warp.arrive(&ctx.state.arrivals, 1);
  return await_own_warps(
      ctx, [&] { return warp.ballot(warp.load_flag(&ctx.state.arrivals) < ctx.arrivals) == 0; });
}

}  // namespace ferry
