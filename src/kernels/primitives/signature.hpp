// The parts of a call's signature that only the device knows, and what follows from the peers' marks.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// For the worker that opens a dispatch. The global scale lies in device memory, so it joins the form here.
template <class Team>
FERRY_WORK uint64_t signature_of(Worker<Team>& worker, const PlanCall& call) {
  uint64_t signature = call.signature;
  if (call.global_scale != nullptr) {
    const uint64_t change = bits_of(*call.global_scale) ^ bits_of(1.0F);
    worker.team.signal(worker.state.global_scales + worker.slot_index(), change);
    signature ^= change << 32;
  }
  const bool unexpected =
      call.expected_ranks != nullptr && worker.team.observe(&worker.state.unexpected) == worker.epoch;
  return unexpected ? signature | Signature::kFlag : signature;
}

/// The overflow mark of this rank in a combine.
template <class Team>
FERRY_WORK int32_t overflow_mark(const Worker<Team>& worker, const RouteView& route) {
  return !route.may_drop && route.totals->dropped != 0 ? worker.node.group_rank + 1 : 0;
}

/// For the lane that writes a dispatch's totals.
template <class Team>
FERRY_WORK void report_overflow(Worker<Team>& worker, const RouteView& route, const RouteTotals& totals) {
  if (route.may_drop || totals.dropped == 0) return;
  const int32_t capacity = route.expert_rows > 0 ? route.expert_rows : totals.rows;
  worker.team.signal(&worker.node.report->overflow, Report::overflow_word(capacity, totals.dropped));
}

/// For the last worker of a combine: tells the host if any rank's rows were lost, and returns whether so.
template <class Team>
FERRY_WORK bool report_lost_rows(Worker<Team>& worker) {
  const uint64_t mark = worker.team.shuffle(worker.marks_heard() & Signature::kOverflow, 0);
  if (mark != 0 && worker.team.lane() == 0) worker.team.signal(&worker.node.report->lost_rows, mark);
  return mark != 0;
}

}  // namespace ferry
