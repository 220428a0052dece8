// Where a dispatch kernel starts, on every device. It runs one step: a whole call or one of its halves.
//
// The call is low-latency if every rank's batch is small. Otherwise it is high-throughput, wholly in its
// receive half.
#pragma once

#include <type_traits>

#include "kernels/internode/high_throughput_dispatch.hpp"
#include "kernels/internode/low_latency_dispatch.hpp"
#include "kernels/internode/plan.hpp"
#include "kernels/low_latency/dispatch_receive.hpp"
#include "kernels/paths.hpp"
#include "kernels/plan/plan.hpp"

namespace ferry {

template <bool kAcross, class Warp>
using PlanRelay = std::conditional_t<kAcross, ListRelay<Warp>, NoRelay>;

/// For the last warp of a call that has failed: fills the rows with NaN.
template <class Warp>
FERRY_WORK void poison(WarpContext<Warp>& ctx, const DispatchCall& call) {
  poison_plan(ctx, call.plan);
  ctx.warp.fill(call.fields[0].output, 0xff, call.rows * call.fields[0].bytes);
  ctx.warp.fill(call.fields[1].output, 0xff, call.scale_map.total_bytes);
}

/// Returns whether the step is over. If not, the call falls back to high-throughput mode, or the path has
/// given up.
template <Scope kScope, class Path, class Warp, class Scatter>
FERRY_WORK bool run_low_latency_dispatch(Warp& warp, Scatter& scatter, const Node& node,
                                         const DispatchCall& call, Tuning tuning,
                                         uint64_t* arrivals = nullptr) {
  using Remote = std::conditional_t<kScope == Scope::kAcross, RemoteDispatch<Warp>, NoRemote>;
  using Sender = PacketSender<Warp, Scatter, Remote>;
  const Halves halves = call.plan.halves;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && halves.sends());
  prefetch_flags(warp, node);
  const WorkSplit split = sends ? Sender::start(warp, scatter, call, tuning) : WorkSplit(0, 1, 0, 1);
  WarpContext<Warp> ctx(warp, node, halves);
  ctx.fast_path = Path::kGivesUp;
  ctx.skips = !Remote::kAcross && halves.skips;
  Remote remote(ctx, call);
  const bool ok = !sends || Sender(ctx, scatter, remote, call, tuning).run(split);
  if (kScope == Scope::kSend || !halves.receives()) return ok || !Path::kGivesUp;

  const Mode mode = PacketReceiver<Warp, Scatter, Remote>(ctx, scatter, remote, call, tuning).run(ok);
  if (arrivals != nullptr) *arrivals = ctx.arrivals;
  if (Remote::kAcross && mode == Mode::kHighThroughput) flush_link_bytes(ctx);
  if (mode == Mode::kHighThroughput || (Path::kGivesUp && mode == Mode::kFailed)) return false;
  end_low_latency(
      ctx, remote, false, [&] { count_kept(ctx, call); }, [&] { poison(ctx, call); });
  return true;
}

/// `scatter` serves low-latency mode. `make_scatter()` gives the one for high-throughput mode, which is made
/// only when it is needed, since its buffers are the scratch memory of the other mode.
template <Scope kScope, class Path = GeneralPath, class Warp, class Scatter, class MakeScatter>
FERRY_WORK void run_dispatch(Warp& warp, Scatter& scatter, MakeScatter make_scatter, const Node& node,
                             const DispatchCall& call, Tuning tuning) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Relay = PlanRelay<kAcross, Warp>;
  using BulkScatter = decltype(make_scatter());
  using HighThroughput =
      std::conditional_t<kAcross, DispatchRelay<Warp, BulkScatter>, Dispatcher<Warp, BulkScatter>>;
  const bool low_latency = Path::kHasLowLatency && call.low_latency();
  uint64_t arrivals = 0;
  if ((low_latency && run_low_latency_dispatch<kScope, Path>(warp, scatter, node, call, tuning, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  WarpContext<Warp> ctx(warp, node, call.plan.halves);
  ctx.arrivals = arrivals;
  // The host has queued a planning kernel before this one, unless it expected low-latency mode.
  if (warp.use_blocks(tuning.num_blocks) && begin_step(ctx) &&
      (call.planned() ? !low_latency || plan_within<Relay>(ctx, call.plan) : reopen<Relay>(ctx, call.plan))) {
    BulkScatter bulk_scatter = make_scatter();
    HighThroughput(ctx, bulk_scatter, call, tuning).run();
    bulk_scatter.drain();
  }
  if (!leave_step(ctx)) return;
  if (complete_call(ctx, kAcross)) {
    if constexpr (kAcross) HighThroughput::complete(ctx, call);
  }
  if (report_failure(ctx)) poison(ctx, call);
}

/// For a device that chooses at run time: calls `step` with the scope of all of the node's calls, as a
/// constant.
template <class Step>
void with_scope(const Node& node, Step step) {
  node.across() ? step(std::integral_constant<Scope, Scope::kAcross>{})
                : step(std::integral_constant<Scope, Scope::kNode>{});
}

}  // namespace ferry
