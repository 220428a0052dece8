// Where a combine kernel starts, on every device. It chooses the mode as dispatch.hpp does, but all ranks
// already know each other's batch sizes from the route.
#pragma once

#include <type_traits>

#include "kernels/internode/high_throughput_combine.hpp"
#include "kernels/internode/low_latency_combine.hpp"
#include "kernels/low_latency/combine.hpp"
#include "kernels/paths.hpp"

namespace ferry {

/// For the last warp of a call that has failed or has lost rows: fills the output with NaN.
template <class Warp>
FERRY_WORK void poison(WarpContext<Warp>& ctx, const CombineCall& call) {
  ctx.warp.fill(call.output, 0xff, call.route.tokens * call.row_bytes);
  if (call.scalars.present) {
    ctx.warp.fill(reinterpret_cast<std::byte*>(call.scalars.out), 0xff,
                  int64_t{call.route.tokens} * call.route.shape.num_topk * 4);
  }
}

/// After a whole call, the caller may overwrite rows that peers read in place.
FERRY_WORK bool awaits_readers(const CombineCall& call) {
  return call.direct_offset != RowOffsets::kNotDirect && call.halves.sends();
}

/// Returns whether the step is over. If not, the call falls back to high-throughput mode, or the path has
/// given up.
template <Scope kScope, class Path, class Warp, class Reducer>
FERRY_WORK bool run_low_latency_combine(Warp& warp, Reducer& reducer, const Node& node,
                                        const CombineCall& call, Tuning tuning,
                                        uint64_t* arrivals = nullptr) {
  using Order = typename Path::Order;
  using Remote = std::conditional_t<kScope == Scope::kAcross, RemoteCombine<Warp, Order>, NoRemote>;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && call.halves.sends());
  prefetch_flags(warp, node);
  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.fast_path = Path::kGivesUp;
  ctx.skips = !Remote::kAcross && call.halves.skips;
  Remote remote(ctx, call);
  LowLatencyCombiner<Warp, Reducer, Order, Remote> combiner(ctx, reducer, remote, call, tuning);
  // A whole call on large batches goes straight to high-throughput mode.
  if (!combiner.applies() && call.halves.receives()) return kScope == Scope::kSend;
  const bool ok = !sends || combiner.send();
  if (kScope == Scope::kSend || !call.halves.receives()) return ok || !Path::kGivesUp;

  const Mode mode = combiner.receive(ok);
  if (arrivals != nullptr) *arrivals = ctx.arrivals;
  if (Remote::kAcross && mode == Mode::kHighThroughput) flush_link_bytes(ctx);
  if (mode == Mode::kHighThroughput || (Path::kGivesUp && mode == Mode::kFailed)) return false;
  const auto check_lost_rows = [&] {
    if (!Path::kGivesUp && report_lost_rows(ctx)) poison(ctx, call);
  };
  end_low_latency(ctx, remote, awaits_readers(call), check_lost_rows, [&] { poison(ctx, call); });
  return true;
}

template <Scope kScope, class Path = GeneralPath, class Warp, class Reducer>
FERRY_WORK void run_combine(Warp& warp, Reducer& reducer, const Node& node, const CombineCall& call,
                            Tuning tuning) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Order = typename Path::Order;
  using HighThroughput =
      std::conditional_t<kAcross, CombineRelay<Warp, Reducer, Order>, Combiner<Warp, Reducer, Order>>;
  uint64_t arrivals = 0;
  if ((Path::kHasLowLatency &&
       run_low_latency_combine<kScope, Path>(warp, reducer, node, call, tuning, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.arrivals = arrivals;
  const bool header_sent = call.route.totals->max_tokens <= call.low_latency_tokens || !call.halves.sends();
  if (warp.use_blocks(tuning.num_blocks) && begin_step(ctx)) {
    if (!header_sent && warp.index() == 0) send_header(ctx, call.signature | overflow_mark(ctx, call.route));
    bool ok = true;
    if constexpr (kAcross) ok = clear_channels(ctx, call.route);
    if (ok) {
      HighThroughput(ctx, reducer, call, tuning).run();
      reducer.flush();
    }
  }
  if (!leave_step(ctx)) return;
  if (complete_call(ctx, kAcross || awaits_readers(call))) {
    if (report_lost_rows(ctx)) poison(ctx, call);
    if constexpr (kAcross) HighThroughput(ctx, reducer, call, tuning).complete();
  }
  if (report_failure(ctx)) poison(ctx, call);
}

}  // namespace ferry
