// Where a combine kernel starts, on every device. It chooses the mode as dispatch.hpp does, but all ranks
// already know each other's batch sizes from the route.
#pragma once

#include <type_traits>

#include "kernels/high_throughput/buffered_combine.hpp"
#include "kernels/high_throughput/combine.hpp"
#include "kernels/internode/high_throughput_combine.hpp"
#include "kernels/internode/low_latency_combine.hpp"
#include "kernels/low_latency/combine.hpp"
#include "kernels/paths.hpp"

namespace ferry {

/// For the last warp of a call that has failed or has lost rows: fills the output with NaN.
template <class Warp>
FERRY_WORK void poison(WarpContext<Warp>& ctx, const CombineCall& call) {
  ctx.warp.fill(call.output, 0xff, call.output_bytes());
  if (call.scalars.present) {
    ctx.warp.fill(reinterpret_cast<std::byte*>(call.scalars.out), 0xff,
                  int64_t{call.route.tokens} * call.route.shape.num_topk * 4);
  }
}

/// Returns whether the step is over. If not, the call runs in high-throughput mode.
template <bool kAcross, class Path, class Warp, class Rows>
FERRY_WORK bool run_low_latency_combine(Warp& warp, const Rows& rows, const Node& node,
                                        const CombineCall& given, Tuning tuning, StepProgress& progress) {
  const CombineCall& call = specialized<Path>(given);
  using Order = typename Path::Order;
  using Remote = std::conditional_t<kAcross, RemoteCombine<Warp, Order>, NoRemote>;
  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.skips = call.halves.skips;
  const RouteTotals totals = *call.route.totals;
  // A whole call on large batches goes straight to high-throughput mode.
  if (totals.max_tokens > call.low_latency_tokens && call.halves.receives()) return false;

  auto reducer = rows.reducer(call);
  Remote remote(ctx, call);
  LowLatencyCombiner<Warp, decltype(reducer), Order, Remote> combiner(ctx, reducer, remote, call, tuning,
                                                                      totals);
  const bool ok = !call.halves.sends() || progress.sent || combiner.send();
  if (!call.halves.receives()) return true;

  if (!progress.left_last && combiner.receive(ok) == Mode::kHighThroughput) {
    if constexpr (kAcross) {
      progress.arrivals = ctx.arrivals;
      flush_link_bytes(ctx);
      return false;
    }
    // Within a node a peer falls back alone only if it has a large batch from a rank that this one skipped.
    none_to_skip(ctx);
  }
  const auto check_lost_rows = [&] {
    if (report_lost_rows(ctx)) poison(ctx, call);
  };
  // After the call, the caller may overwrite rows that peers read in place.
  end_low_latency(ctx, remote, combiner.direct(), progress.left_last, check_lost_rows,
                  [&] { poison(ctx, call); });
  return true;
}

template <class Order, class Warp, class Reducer>
FERRY_WORK void run_buffered_combine(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call,
                                     Tuning tuning, bool header_sent) {
  if (!begin_step(ctx, call.buffer.step)) return;
  BufferRounds<Warp> rounds(ctx, call.route, call.buffer);
  BufferedCombiner<Warp, Reducer, Order> combiner(ctx, reducer, call, tuning);
  if (rounds.opens_call()) {
    if (!header_sent && ctx.warp.index() == 0) send_header(ctx, signature_of(ctx, call));
    if (!combiner.start()) return;
  }
  rounds.run(combiner);
}

/// `rows.reducer(call)` gives the `Reducer` of low-latency mode, and `rows.bulk_reducer(call)` that of
/// high-throughput mode.
template <Scope kScope, class Warp, class Rows>
FERRY_WORK void run_combine(Warp& warp, const Rows& rows, const Node& node, const CombineCall& given,
                            Tuning tuning, StepProgress progress = {}) {
  constexpr bool kAcross = is_across(kScope);
  using Path = PathFor<kScope>;
  using Order = typename Path::Order;
  using Reducer = decltype(rows.bulk_reducer(given));
  using HighThroughput =
      std::conditional_t<kAcross, CombineRelay<Warp, Reducer, Order>, Combiner<Warp, Reducer, Order>>;
  if (Path::kHasLowLatency &&
      run_low_latency_combine<kAcross, Path>(warp, rows, node, given, tuning, progress)) {
    return;
  }

  const CombineCall& call = specialized<Path>(given);
  const bool buffered = takes_buffer<kScope>(call.buffer);
  if (buffered && (SendBuffer::is_pass(call.buffer.step) || call.buffer.follows_round)) {
    warp.await_previous_kernel();
  }
  Reducer reducer = rows.bulk_reducer(call);
  WarpContext<Warp> ctx(warp, node, call.halves);
  ctx.arrivals = progress.arrivals;
  const bool header_sent = call.route.totals->max_tokens <= call.low_latency_tokens || !call.halves.sends();
  if (buffered) {
    ctx.beyond_budget = !warp.use_blocks(tuning.num_blocks);
    if (!ctx.beyond_budget || call.buffer.fills_ahead()) {
      run_buffered_combine<Order>(ctx, reducer, call, tuning, header_sent);
    }
  } else if (warp.use_blocks(tuning.num_blocks) && begin_step(ctx)) {
    if (!header_sent && warp.index() == 0) send_header(ctx, signature_of(ctx, call));
    bool ok = true;
    if constexpr (kAcross) ok = clear_channels(ctx);
    if (ok) {
      HighThroughput(ctx, reducer, call, tuning).run();
      reducer.flush();
    }
  }
  if (!leave_step(ctx, buffered ? call.buffer.step : SendBuffer::Step::kAllRounds)) return;
  // The last barrier of a buffered call has waited for those that read its rows.
  if (complete_call(ctx, kAcross || (!buffered && call.direct_offset != RowOffsets::kNotDirect))) {
    if (report_lost_rows(ctx)) poison(ctx, call);
    if constexpr (kAcross) HighThroughput(ctx, reducer, call, tuning).complete();
  }
  if (report_failure(ctx)) poison(ctx, call);
}

}  // namespace ferry
