// The steps that a device runs, from their start to the report of a failure.
//
// A step is a whole call or one of its halves. It is low-latency if every rank's batch is small, and
// otherwise it streams, all of it in the receive half. The streaming scatter mover is made only when it is
// needed, since its buffers are the scratch memory of a low-latency dispatch.
#pragma once

#include "kernels/internode/high_throughput_combine.hpp"
#include "kernels/internode/high_throughput_dispatch.hpp"
#include "kernels/low_latency/combine.hpp"
#include "kernels/low_latency/dispatch_receive.hpp"
#include "kernels/plan/plan.hpp"

namespace ferry {

template <bool kAcross, class Warp>
FERRY_WORK bool prepare_high_throughput(WarpContext<Warp>& ctx, const DispatchCall& call, bool has_packet) {
  if (!call.planned()) return reopen<kAcross>(ctx, call.plan);
  return !has_packet || plan_within<kAcross>(ctx, call.plan);
}

/// For the last warp of a step that may have failed.
template <class Warp>
FERRY_WORK void poison_if_failed(WarpContext<Warp>& ctx, const DispatchCall& call) {
  if (!ctx.report_failure()) return;
  poison_plan(ctx, call.plan);
  ctx.warp.fill(call.fields[0].output, 0xff, call.rows * call.fields[0].bytes);
  ctx.warp.fill(call.fields[1].output, 0xff, call.scale_map.total_bytes);
}

template <class Warp>
FERRY_WORK void fill_with_nan(WarpContext<Warp>& ctx, const CombineCall& call) {
  ctx.warp.fill(call.output, 0xff, call.route.tokens * call.row_bytes);
  if (call.has_scalars) {
    ctx.warp.fill(reinterpret_cast<std::byte*>(call.scalars_out), 0xff,
                  int64_t{call.route.tokens} * call.route.shape.num_topk * 4);
  }
}

template <class Warp>
FERRY_WORK void poison_if_failed(WarpContext<Warp>& ctx, const CombineCall& call) {
  if (ctx.report_failure()) fill_with_nan(ctx, call);
}

/// Ends a low-latency call's receive half, for all warps. `on_success` is for the last, if all went well. It
/// repeats the end of a call that streams, so that all the code of a low-latency one is in one stretch.
template <bool kAcross, class Warp, class Call, class OnSuccess>
FERRY_WORK void end_low_latency(WarpContext<Warp>& ctx, const Call& call, const RouteView& route,
                                bool awaits_readers, OnSuccess on_success) {
  ctx.fast_path = false;
  if (!ctx.leave()) return;
  if (ctx.skips) fail_if_overtaken(ctx);
  if (!ctx.failed() && ctx.free_slot(awaits_readers)) {
    on_success();
    if constexpr (!kAcross) return;
    PacketChannels<Warp>(ctx, route).complete();
  }
  poison_if_failed(ctx, call);
}

/// Returns whether the step is over. If not, it streams, or after a `kFastPath` attempt it starts again.
template <Scope kScope, bool kFastPath, class Warp, class RegisterScatter>
FERRY_WORK bool run_low_latency_dispatch(Warp& warp, RegisterScatter& register_scatter, const Node& node,
                                         const DispatchCall& call, Tuning tuning,
                                         uint64_t* arrivals = nullptr) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Sender = PacketSender<Warp, RegisterScatter, kAcross>;
  const PlanCall& plan = call.plan;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && plan.halves.sends());
  if (kFastPath && plan.halves.skips) return false;
  prefetch_flags(warp, node);
  const WorkSplit split = sends ? Sender::start(warp, register_scatter, call, tuning) : WorkSplit(0, 1, 0, 1);
  WarpContext<Warp> ctx(warp, node, plan.halves);
  ctx.fast_path = kFastPath;
  ctx.skips = !kFastPath && !kAcross && plan.halves.skips;
  const bool ok = !sends || Sender(ctx, register_scatter, call, tuning).run(split);
  if (kScope == Scope::kSend || !plan.halves.receives()) return ok || !kFastPath;

  const Mode mode =
      PacketReceiver<Warp, RegisterScatter, kAcross>(ctx, register_scatter, call, tuning).run(ok);
  if (arrivals != nullptr) *arrivals = ctx.arrivals;
  if (kAcross && mode == Mode::kHighThroughput) ctx.flush_link_bytes();
  if (mode == Mode::kHighThroughput || (kFastPath && mode == Mode::kFailed)) return false;
  end_low_latency<kAcross>(ctx, call, plan.route, false, [&] { count_kept(ctx, call); });
  return true;
}

template <Scope kScope, class Warp, class RegisterScatter, class MakeScatter>
FERRY_WORK void run_dispatch(Warp& warp, RegisterScatter& register_scatter, MakeScatter make_scatter,
                             const Node& node, const DispatchCall& call, Tuning tuning) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Reducer = decltype(make_scatter());
  using HighThroughput = std::conditional_t<kAcross, DispatchRelay<Warp, Reducer>, Dispatcher<Warp, Reducer>>;
  const PlanCall& plan = call.plan;
  const bool low_latency = kScope != Scope::kHighThroughput && call.low_latency();
  uint64_t arrivals = 0;
  if ((low_latency &&
       run_low_latency_dispatch<kScope, false>(warp, register_scatter, node, call, tuning, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  WarpContext<Warp> ctx(warp, node, plan.halves);
  ctx.arrivals = arrivals;
  if (warp.use_blocks(tuning.num_blocks) && ctx.begin() &&
      prepare_high_throughput<kAcross>(ctx, call, low_latency)) {
    Reducer reducer = make_scatter();
    HighThroughput(ctx, reducer, call, tuning).run();
    reducer.drain();
  }
  if (!ctx.leave()) return;
  if (ctx.complete(kAcross)) {
    if constexpr (kAcross) HighThroughput::complete(ctx, call);
  }
  poison_if_failed(ctx, call);
}

template <bool kAcross, class Warp>
FERRY_WORK bool prepare_high_throughput(WarpContext<Warp>& ctx, const CombineCall& call, bool header_sent) {
  if (!header_sent && ctx.warp.index() == 0) ctx.send_header(call.signature | overflow_mark(ctx, call.route));
  if constexpr (kAcross) return clear_channels(ctx, call.route);
  return true;
}

/// After a whole call, the caller may overwrite rows that are read in place.
FERRY_WORK bool awaits_readers(const CombineCall& call) {
  return call.direct_offset != RowOffsets::kNotDirect && call.halves.sends();
}

/// As `run_low_latency_dispatch`.
template <Scope kScope, bool kFastPath, class Warp, class Reducer>
FERRY_WORK bool run_low_latency_combine(Warp& warp, Reducer& reducer, const Node& node,
                                        const CombineCall& call, Tuning tuning,
                                        uint64_t* arrivals = nullptr) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && call.halves.sends());
  if (kFastPath && call.halves.skips) return false;
  prefetch_flags(warp, node);
  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.fast_path = kFastPath;
  ctx.skips = !kFastPath && !kAcross && call.halves.skips;
  LowLatencyCombiner<Warp, Reducer, kAcross> combiner(ctx, reducer, call, tuning);
  // A whole call that streams makes no offer.
  if (!combiner.applies() && call.halves.receives()) return kScope == Scope::kSend;
  const bool ok = !sends || combiner.send();
  if (kScope == Scope::kSend || !call.halves.receives()) return ok || !kFastPath;

  const Mode mode = combiner.receive(ok);
  if (arrivals != nullptr) *arrivals = ctx.arrivals;
  if (kAcross && mode == Mode::kHighThroughput) ctx.flush_link_bytes();
  if (mode == Mode::kHighThroughput || (kFastPath && mode == Mode::kFailed)) return false;
  end_low_latency<kAcross>(ctx, call, call.route, awaits_readers(call), [&] {
    if (!kFastPath && report_lost_rows(ctx)) fill_with_nan(ctx, call);
  });
  return true;
}

template <Scope kScope, class Warp, class Reducer>
FERRY_WORK void run_combine(Warp& warp, Reducer& reducer, const Node& node, const CombineCall& call,
                            Tuning tuning) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using HighThroughput = std::conditional_t<kAcross, CombineRelay<Warp, Reducer>, Combiner<Warp, Reducer>>;
  uint64_t arrivals = 0;
  if ((kScope != Scope::kHighThroughput &&
       run_low_latency_combine<kScope, false>(warp, reducer, node, call, tuning, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.arrivals = arrivals;
  const bool low_latency = call.route.totals->max_tokens <= call.low_latency_tokens;
  if (warp.use_blocks(tuning.num_blocks) && ctx.begin() &&
      prepare_high_throughput<kAcross>(ctx, call, low_latency || !call.halves.sends())) {
    HighThroughput(ctx, reducer, call, tuning).run();
    reducer.flush();
  }
  if (!ctx.leave()) return;
  if (ctx.complete(kAcross || awaits_readers(call))) {
    if (report_lost_rows(ctx)) fill_with_nan(ctx, call);
    if constexpr (kAcross) HighThroughput(ctx, reducer, call, tuning).complete();
  }
  poison_if_failed(ctx, call);
}

/// For a device that chooses at run time: calls `step` with the scope of all of the node's calls, as a
/// constant.
template <class Step>
void with_scope(const Node& node, Step step) {
  node.across() ? step(std::integral_constant<Scope, Scope::kAcross>{})
                : step(std::integral_constant<Scope, Scope::kNode>{});
}

}  // namespace ferry
