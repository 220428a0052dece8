// A combine on the fast path. The partials travel as in ../combine.hpp: tagged, through the ring, or not at
// all because the token's rank reads the rows in place. All sums are done in registers.
//
// `rows.vector_sum()` gives an FP32 sum of zero for one vector, with these methods:
//   add(words, weight)   adds a vector, with one rounding to FP32
//   add_rounded(sum)     rounds another sum to the row type, and adds that
//   round_into(words)    rounds the sum to the row type
#pragma once

#include "kernels/low_latency/fast/combine_receive.hpp"
#include "kernels/low_latency/fast/combine_send.hpp"
#include "kernels/paths.hpp"

namespace ferry {

/// Returns whether the step is over for this warp. `ok` is the result of `FastStep::begin`.
template <bool kTagged, class Warp, class Rows>
FERRY_WORK bool run_fast_halves(FastStep<Warp>& step, const Rows& rows, const CombineCall& call,
                                const CombineForm<Warp, kTagged>& form, bool ok, int32_t tasks, Tuning tuning,
                                StepProgress& progress) {
  if (call.halves.sends() && !FastPartialSender(step, rows, call, form).run(ok, tasks)) return false;
  if (!call.halves.receives()) return true;
  progress.sent = true;
  step.take_epoch();
  // A discarded line must be gone before a peer may write it again.
  const After after = kTagged || form.direct() ? After::kLoads : After::kLoadsAndStores;
  if (FastTokenSummer(step, rows, call, form).run(ok, tuning)) {
    return step.end(ok, after, form.direct(), progress);
  }
  flush_link_bytes(step.ctx);
  return false;
}

/// Brings some of this rank's rows to L2 while the call waits for its slot and its peers, since the experts'
/// weights may have pushed them out. Many rows that are pushed keep the memory busy anyway.
template <class Warp>
FERRY_WORK void prefetch_rows(Warp& warp, const CombineCall& call, int32_t first, int32_t end, bool pushes) {
  constexpr int32_t kMaxBytes = 2 << 20;
  constexpr int32_t kStep = 4096;
  const int64_t all = end * call.row_bytes;
  if (call.route.expert_rows > 0 || call.input_stride != call.row_bytes || (pushes && all > 2 * kMaxBytes)) {
    return;
  }
  const auto begin = static_cast<int32_t>(min<int64_t>(first * call.row_bytes, kMaxBytes));
  const auto bytes = static_cast<int32_t>(min<int64_t>(all, kMaxBytes));
  FERRY_ROLLED
  for (int32_t at = begin + (warp.num_warps() - 1 - warp.index()) * kStep; at < bytes;
       at += warp.num_warps() * kStep) {
    if (warp.lane() == 0) warp.prefetch_range(call.input + at, min(kStep, bytes - at));
  }
}

/// Returns whether the step is over for this warp. If not, `run_combine` goes on from `progress`.
template <class Warp, class Rows>
FERRY_WORK bool run_fast_combine(Warp& warp, const Rows& rows, const Node& node, const CombineCall& given,
                                 Tuning tuning, FastPath path, StepProgress& progress) {
  if (!path.has(FastPath::kExists)) return false;
  CombineCall call = specialized<LowLatencyFastPath>(given);
  const RouteTotals totals = *call.route.totals;
  FastStep<Warp> step(warp, node, call.halves);
  // The first rows need not wait for the totals: a rank nearly always has two for each of its tokens.
  const bool prefetches = !path.has(FastPath::kTagged) && call.halves.sends();
  const auto likely_rows = static_cast<int32_t>(min<int64_t>(call.rows, 2 * call.route.tokens));
  if (prefetches) prefetch_rows(warp, call, 0, likely_rows, path.has(FastPath::kPushes));
  const bool begun = warp.warp_in_block() != 0 || step.begin();
  if (prefetches) prefetch_rows(warp, call, likely_rows, totals.used_rows, path.has(FastPath::kPushes));
  if (totals.dropped != 0 || totals.max_tokens > call.low_latency_tokens) return false;
  call.signature |= totals.origin;
  // Only the route knows whether the other ranks have few tokens too.
  if (path.has(FastPath::kTagged) && totals.max_tokens <= call.tagged.tokens) {
    const CombineForm<Warp, true> form(step.ctx, call, given, path);
    return run_fast_halves(step, rows, call, form, begun, totals.tasks, tuning, progress);
  }
  const CombineForm<Warp, false> form(step.ctx, call, given, path);
  return run_fast_halves(step, rows, call, form, begun, totals.tasks, tuning, progress);
}

}  // namespace ferry
