// Where a dispatch kernel starts, on every device. It runs one step: a whole call or one of its halves.
//
// The call is low-latency if every rank's batch is small. Otherwise it is high-throughput, wholly in its
// receive half.
#pragma once

#include <type_traits>

#include "kernels/high_throughput/buffered_dispatch.hpp"
#include "kernels/high_throughput/dispatch.hpp"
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

/// Returns whether the step is over. If not, the call falls back to high-throughput mode.
template <bool kAcross, class Warp, class Rows>
FERRY_WORK bool run_low_latency_dispatch(Warp& warp, const Rows& rows, const Node& node,
                                         const DispatchCall& call, Tuning tuning, StepProgress& progress) {
  using Remote = std::conditional_t<kAcross, RemoteDispatch<Warp>, NoRemote>;
  auto scatter = rows.scatter(call);
  using Scatter = decltype(scatter);
  WarpContext<Warp> ctx(warp, node, call.plan.halves);
  ctx.skips = call.plan.halves.skips;
  Remote remote(ctx, call);
  const bool ok = !call.plan.halves.sends() || progress.sent ||
                  PacketSender<Warp, Scatter, Remote>(ctx, scatter, remote, call, tuning).run();
  if (!call.plan.halves.receives()) return true;

  // No tagged header says that the planner has finished with the route, which the next plan writes again.
  // And the first header must reach each peer before the second, which another block may send.
  PacketReceiver<Warp, Scatter, Remote> receiver(ctx, scatter, remote, call, tuning);
  if (!progress.left_last && receiver.run(ok) == Mode::kHighThroughput &&
      (!call.plan.halves.sends() || grid_barrier(ctx))) {
    progress.arrivals = ctx.arrivals;
    flush_link_bytes(ctx);
    return false;
  }
  end_low_latency(
      ctx, remote, false, progress.left_last, [&] { count_kept(ctx, call); }, [&] { poison(ctx, call); });
  return true;
}

/// `rows.scatter(call)` gives the `Scatter` of low-latency mode, and `rows.bulk_scatter(call)` that of
/// high-throughput mode. The second is made only when it is needed, since its buffers are the scratch memory
/// of the other mode.
template <Scope kScope, class Warp, class Rows>
FERRY_WORK void run_dispatch(Warp& warp, const Rows& rows, const Node& node, const DispatchCall& given,
                             Tuning tuning, StepProgress progress = {}) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Path = PathFor<kScope>;
  using Relay = PlanRelay<kAcross, Warp>;
  using BulkScatter = decltype(rows.bulk_scatter(given));
  using HighThroughput =
      std::conditional_t<kAcross, DispatchRelay<Warp, BulkScatter>, Dispatcher<Warp, BulkScatter>>;
  const bool low_latency = Path::kHasLowLatency && given.low_latency();
  if (low_latency && run_low_latency_dispatch<kAcross>(warp, rows, node, given, tuning, progress)) return;

  const DispatchCall& call = specialized<Path>(given);
  const bool buffered = takes_buffer<kScope>(call.buffer);
  const SendBuffer::Step step = buffered ? call.buffer.step : SendBuffer::Step::kAllRounds;
  WarpContext<Warp> ctx(warp, node, call.plan.halves);
  ctx.arrivals = progress.arrivals;
  bool ok = warp.use_blocks(tuning.num_blocks) && begin_step(ctx, step);
  if (ok && (!buffered || BufferRounds<Warp>(ctx, call.plan.route, call.buffer).opens_call())) {
    // The host has queued a planning kernel before this one, unless it expected low-latency mode.
    ok = call.planned() ? !low_latency || plan_within<Relay>(ctx, call.plan) : reopen<Relay>(ctx, call.plan);
  }
  if (ok) {
    BulkScatter bulk_scatter = rows.bulk_scatter(call);
    if (buffered) {
      BufferedDispatcher<Warp, BulkScatter>(ctx, bulk_scatter, call, tuning).run();
    } else {
      HighThroughput(ctx, bulk_scatter, call, tuning).run();
      bulk_scatter.drain();
    }
  }
  if (!leave_step(ctx, step)) return;
  if (complete_call(ctx, kAcross)) {
    if constexpr (kAcross) HighThroughput::complete(ctx, call);
  }
  if (report_failure(ctx)) poison(ctx, call);
}

/// For a device that chooses at run time: calls `step` with `Scope::kLowLatency` or `Scope::kAcross`, as a
/// constant.
template <class Step>
void with_scope(const Node& node, Step step) {
  node.across() ? step(std::integral_constant<Scope, Scope::kAcross>{})
                : step(std::integral_constant<Scope, Scope::kLowLatency>{});
}

}  // namespace ferry
