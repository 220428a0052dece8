// The parts of a call's signature that only the device knows, and what follows from the peers' marks.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// For the warp that opens a dispatch. The global scale lies in device memory, so it joins the form here.
template <class Warp>
FERRY_WORK uint64_t signature_of(WarpContext<Warp>& ctx, const PlanCall& call) {
  uint64_t signature = call.signature;
  if (call.global_scale != nullptr) {
    const uint64_t change = bits_of(*call.global_scale) ^ bits_of(1.0F);
    ctx.warp.signal(ctx.state.global_scales + ctx.slot_index(), change);
    signature ^= change << 32;
  }
  const bool unexpected =
      call.expected_ranks != nullptr && ctx.warp.load_flag(&ctx.state.unexpected) == ctx.epoch;
  return unexpected ? signature | Signature::kFlag : signature;
}

/// The overflow mark of this rank in a combine.
template <class Warp>
FERRY_WORK int32_t overflow_mark(const WarpContext<Warp>& ctx, const RouteView& route) {
  return !route.may_drop && route.totals->dropped != 0 ? ctx.node.group_rank + 1 : 0;
}

/// For the lane that writes a dispatch's totals.
template <class Warp>
FERRY_WORK void report_overflow(WarpContext<Warp>& ctx, const RouteView& route, const RouteTotals& totals) {
  if (route.may_drop || totals.dropped == 0) return;
  const int32_t capacity = route.expert_rows > 0 ? route.expert_rows : totals.rows;
  ctx.warp.signal(&ctx.node.report->overflow, Report::overflow_word(capacity, totals.dropped));
}

/// For the last warp of a combine: tells the host if any rank's rows were lost, and returns whether so.
template <class Warp>
FERRY_WORK bool report_lost_rows(WarpContext<Warp>& ctx) {
  const uint64_t mark = ctx.warp.shuffle(ctx.marks_heard() & Signature::kOverflow, 0);
  if (mark != 0 && ctx.warp.lane() == 0) ctx.warp.signal(&ctx.node.report->lost_rows, mark);
  return mark != 0;
}

}  // namespace ferry
