// Ranks trade the counts of their whole batch, and each lays out its output. The host, if it waits, is
// told the size at once.
#pragma once

#include "kernels/plan/sort.hpp"
#include "kernels/low_latency/mode.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

template <class Team, class Relay>
class Counter {
 public:
  using Choices = Chooser<Team, Relay::kAcross>;

  FERRY_WORK Counter(Worker<Team>& worker, Relay& relay, const PlanCall& call)
      : worker_(worker),
        team_(worker.team),
        relay_(relay),
        call_(call),
        route_(call.route),
        shape_(call.route.shape) {}

  /// The last worker is the least likely to have a segment.
  FERRY_WORK bool speaker() const { return team_.worker() == team_.workers() - 1; }

  FERRY_WORK bool send(Choices& chooser) {
    chooser.sort();
    if (!worker_.barrier()) return false;

    if (worker_.state.bad_ids != 0) {
      if (speaker()) report_bad_id(worker_);
      if (call_.bad_ids == BadIds::kReject) {
        if (speaker()) report_size(Report::kRejected);
        return false;
      }
    }
    if constexpr (Relay::kAcross) {
      if (!clear_channels(worker_, call_) || !relay_.await_outboxes(0)) {
        return false;
      }
    }
    send_counts(chooser);
    if (!worker_.barrier()) return false;
    if (speaker()) worker_.greet(signature_of(worker_, call_), Greeting::kStreaming, route_.tokens);
    return true;
  }

  /// For the speaker. The others know the layout after the next barrier.
  FERRY_WORK bool lay_out() {
    if (!worker_.meet() ||
        !worker_.await_ranks([&](int32_t rank) { return worker_.offer_of(rank) == Greeting::kStreaming; })) {
      return false;
    }
    if (worker_.degraded()) clear_absent_counts();
    Arranger<Team, Relay::kAcross> arranger(worker_, call_, worker_.inbox().counts);
    const int64_t needed = arranger.arrange(route_.first_rows, route_.extents, route_.counts);
    if (call_.capacity < 0 && needed > kMaxRows) return worker_.fail_with(Failure::kTooManyRows, kNobody);
    if (call_.capacity < 0) report_size(needed | (any_unexpected() ? Report::kFlagged : 0));
    for_each(team_, shape_.experts_on(worker_.node.group_rank),
             [&](int32_t expert) { call_.out_counts[expert] = route_.counts[expert]; });

    int32_t most_tokens = 0;
    for (int32_t source = team_.lane(); source < shape_.ranks; source += Team::kLanes) {
      route_.source_tokens[source] = worker_.inbox().greetings[source].tokens;
      most_tokens = greater(most_tokens, route_.source_tokens[source]);
    }
    most_tokens = maximum(team_, most_tokens);
    const RouteTotals totals = arranger.totals(most_tokens);
    if (team_.lane() == 0) {
      *route_.totals = totals;
      *call_.out_overflow = totals.dropped;
      report_overflow(worker_, route_, totals);
    }
    tally_experts(worker_, shape_, worker_.inbox().counts);
    describe_sources(worker_, call_, worker_.inbox().counts, route_.first_rows,
                     {totals.rows, route_.expert_rows});
    return true;
  }

 private:
  FERRY_WORK void report_size(int64_t rows) {
    if (team_.lane() == 0) team_.signal(&worker_.node.report->size, Report::size_word(call_.serial, rows));
  }

  /// Whether any rank's ids did not give its `expected_ranks`.
  FERRY_WORK bool any_unexpected() {
    bool any = false;
    for_each(team_, call_.capacity < 0 ? shape_.ranks : 0,
             [&](int32_t source) { any = (worker_.signature_from(source) & Signature::kFlag) != 0 || any; });
    return team_.ballot(any) != 0;
  }

  /// A call of another shape may have left counts in their place.
  FERRY_WORK void clear_absent_counts() {
    const int32_t length = shape_.experts_per_rank + 1;
    for_each(team_, shape_.ranks * length, [&](int32_t i) {
      if (worker_.absent(i / length)) worker_.inbox().counts[i] = 0;
    });
    team_.sync();
  }

  FERRY_WORK void send_counts(Choices& chooser) {
    const int32_t step = team_.workers() * Team::kLanes;
    for (int32_t expert = team_.worker() * Team::kLanes + team_.lane(); expert < shape_.expert_numbers();
         expert += step) {
      send_count(shape_.rank_of(expert), shape_.local_expert(expert), chooser.scan_expert(expert));
    }
    for (int32_t rank = team_.workers() - 1 - team_.worker(); rank < shape_.ranks; rank += team_.workers()) {
      const int32_t tokens = chooser.scan_rank(rank);
      if (team_.lane() == 0) send_count(rank, shape_.experts_per_rank, tokens);
    }
  }

  /// See `SlotHead::count`.
  FERRY_WORK void send_count(int32_t rank, int32_t index, int32_t count) {
    if (worker_.absent(rank)) return;
    if constexpr (Relay::kAcross) {
      if (rank >= shape_.node_ranks) {
        relay_.counts_for(rank)[index] = count;
        return;
      }
    }
    worker_.slot(rank).head->count(shape_, worker_.node.rank, index) = count;
    worker_.count_link(rank, sizeof count);
  }

  Worker<Team>& worker_;
  Team& team_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
};

}  // namespace ferry
