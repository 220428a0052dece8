// Ranks trade the counts of their whole batch, and each lays out its output. The host, if it waits, is
// told the size at once.
#pragma once

#include "protocol/choices.hpp"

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
      if (speaker()) report_bad_id();
      if (call_.reject_bad_ids) return false;
    }
    if constexpr (Relay::kAcross) {
      if (!relay_.await_outboxes(0)) return false;
    }
    send_counts(chooser);
    if (!worker_.barrier()) return false;
    if (speaker()) worker_.greet(call_.signature, route_.tokens);
    return true;
  }

  /// For the speaker, once all counts are in. The others know the layout after the next barrier.
  FERRY_WORK bool lay_out() {
    const int64_t limit = call_.capacity < 0 ? kMaxRows : call_.capacity;
    int64_t dropped = 0;
    const int64_t needed = shape_.by_expert ? lay_out_experts(limit, dropped) : lay_out_ranks(limit, dropped);
    if (call_.capacity < 0 && needed > limit) {
      return worker_.fail_with(Failure::kTooManyRows, kNobody);
    }
    if (call_.capacity < 0) report_size(needed);

    int32_t most_tokens = 0;
    for (int32_t source = team_.lane(); source < shape_.ranks; source += Team::kLanes) {
      route_.source_tokens[source] = worker_.inbox().greetings[source].tokens;
      most_tokens = greater(most_tokens, route_.source_tokens[source]);
    }
    most_tokens = maximum(team_, most_tokens);
    if (team_.lane() == 0) {
      const int32_t rows = narrow(call_.capacity < 0 ? needed : limit);
      *route_.totals = {rows, narrow(lesser(needed, limit)), narrow(dropped), most_tokens, 0, 0};
      *call_.out_overflow = narrow(dropped);
    }
    return true;
  }

 private:
  FERRY_WORK void report_bad_id() {
    Report& report = *worker_.node.report;
    if (team_.lane() == 0) report.bad_id = worker_.state.bad_id;
    team_.release();
    if (team_.lane() == 0) team_.signal(&report.bad_calls, ++worker_.state.bad_calls);
    team_.release();
    if (call_.reject_bad_ids) report_size(Report::kRejected);
  }

  FERRY_WORK void report_size(int64_t rows) {
    if (team_.lane() == 0) team_.signal(&worker_.node.report->size, Report::size_word(call_.serial, rows));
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
    if constexpr (Relay::kAcross) {
      if (rank >= shape_.node_ranks) {
        relay_.counts_for(rank)[index] = count;
        return;
      }
    }
    worker_.slot(rank).head->count(shape_, worker_.node.rank, index) = count;
    worker_.count_link(rank, sizeof count);
  }

  /// Rows are ordered by their source's rank in the group.
  FERRY_WORK int32_t source_at(int32_t rank) const {
    if constexpr (Relay::kAcross) return worker_.cluster().position_of[rank];
    return rank;
  }

  FERRY_WORK int32_t count_from(int32_t source, int32_t expert) const {
    return worker_.inbox().count(shape_, source, expert);
  }

  FERRY_WORK int64_t choices_for(int32_t expert) const {
    int64_t sum = 0;
    FERRY_UNROLL
    for (int32_t source = 0; source < shape_.ranks; ++source) sum += count_from(source, expert);
    return sum;
  }

  /// Rows beyond the limit are dropped or make the call fail, so their numbers may saturate.
  FERRY_WORK static int32_t narrow(int64_t row) { return static_cast<int32_t>(lesser(row, kMaxRows)); }

  FERRY_WORK int64_t lay_out_experts(int64_t limit, int64_t& dropped) {
    int64_t count = 0;
    const int64_t needed = scan_range(
        team_, shape_.experts_on(worker_.node.group_rank),
        [&](int32_t expert) {
          count = choices_for(expert);
          return round_up(count, call_.align);
        },
        [&](int32_t expert, int64_t start) {
          const int64_t kept = greater<int64_t>(0, lesser(count, limit - start));
          dropped += count - kept;
          call_.out_counts[expert] = narrow(kept);
          route_.expert_ends[expert] = narrow(start + count);
          for (int32_t rank = 0; rank < shape_.ranks; ++rank) {
            const int32_t source = source_at(rank);
            route_.first_rows_of(source)[expert] = narrow(start);
            start += count_from(source, expert);
          }
        });
    dropped = total(team_, dropped);
    return needed;
  }

  FERRY_WORK int64_t lay_out_ranks(int64_t limit, int64_t& dropped) {
    const int64_t needed = scan_range(
        team_, shape_.ranks,
        [&](int32_t rank) { return int64_t{count_from(source_at(rank), shape_.experts_per_rank)}; },
        [&](int32_t rank, int64_t start) { *route_.first_rows_of(source_at(rank)) = narrow(start); });
    dropped = greater<int64_t>(0, needed - limit);
    // When rows are dropped, the list step counts the choices of those that remain.
    for (int32_t expert = team_.lane(); expert < shape_.experts_on(worker_.node.group_rank);
         expert += Team::kLanes) {
      call_.out_counts[expert] = dropped == 0 ? narrow(choices_for(expert)) : 0;
    }
    return needed;
  }

  Worker<Team>& worker_;
  Team& team_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
};

}  // namespace ferry
