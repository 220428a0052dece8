// The first part of planning a high-throughput dispatch. The ranks send each other the counts of their whole
// batch, and each lays out its output. The host, if it waits, is told the size at once.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/plan/sort.hpp"

namespace ferry {

template <class Warp, class Relay>
class CountExchange {
 public:
  using Sorter = TopkSorter<Warp, Relay::kAcross>;

  FERRY_WORK CountExchange(WarpContext<Warp>& ctx, Relay& relay, const PlanCall& call)
      : ctx_(ctx),
        warp_(ctx.warp),
        relay_(relay),
        call_(call),
        route_(call.route),
        shape_(call.route.shape) {}

  /// The last warp is the least likely to have a segment.
  FERRY_WORK bool is_leader() const { return warp_.index() == warp_.num_warps() - 1; }

  /// Once this warp has counted its segment.
  FERRY_WORK bool send(Sorter& sorter) {
    if (!grid_barrier(ctx_)) return false;

    if (ctx_.state.bad_ids != 0) {
      if (is_leader()) report_bad_id(ctx_);
      if (call_.bad_ids == BadIds::kReject) {
        if (is_leader()) report_size(Report::kRejected);
        return false;
      }
    }
    if constexpr (Relay::kAcross) {
      if (!relay_.open() || !relay_.await_outboxes(0)) {
        return false;
      }
    }
    send_counts(sorter);
    if (!grid_barrier(ctx_)) return false;
    if (is_leader()) send_header(ctx_, signature_of(ctx_, call_), route_.tokens);
    return true;
  }

  /// For the leader. The other warps know the layout after the next barrier.
  FERRY_WORK bool lay_out() {
    if (!wait_for_headers(ctx_) || !await_ranks(ctx_, [&](int32_t rank) {
          return ready_tokens_of(ctx_, rank) == CallHeader::kHighThroughput;
        })) {
      return false;
    }
    if (ctx_.any_excluded()) clear_excluded_counts();
    OutputLayout<Warp, Relay::kAcross> output(ctx_, call_, counts());
    const int64_t needed = output.compute(route_.first_rows, route_.extents, route_.counts);
    if (call_.capacity < 0 && needed > kMaxRows) return fail(ctx_, Failure::kTooManyRows, kNobody);
    if (call_.capacity < 0) report_size(needed | (any_flagged() ? Report::kFlagged : 0));
    for_each(warp_, shape_.experts_on(ctx_.node.group_rank),
             [&](int32_t expert) { call_.out_counts[expert] = route_.counts[expert]; });

    int32_t max_tokens = 0;
    for (int32_t source = warp_.lane(); source < shape_.ranks; source += Warp::kLanes) {
      route_.source_tokens[source] = ctx_.own_head().tokens[source];
      max_tokens = max(max_tokens, route_.source_tokens[source]);
    }
    max_tokens = maximum(warp_, max_tokens);
    const RouteTotals totals = output.totals(max_tokens);
    if (warp_.lane() == 0) {
      *route_.totals = totals;
      *call_.out_overflow = totals.dropped;
      report_overflow(ctx_, route_, totals);
    }
    return true;
  }

  /// After `lay_out` and a barrier: what no other warp has to wait for.
  FERRY_WORK void describe() {
    if (warp_.index() != max(warp_.num_warps() - 2, 0)) return;
    count_expert_rows(ctx_, shape_, counts());
    describe_sources(ctx_, call_, counts(), route_.first_rows, route_.limit());
  }

 private:
  FERRY_WORK SourceCounts counts() const { return {ctx_.own_head().counts, shape_.experts_per_rank + 1}; }

  FERRY_WORK void report_size(int64_t rows) {
    if (warp_.lane() == 0) warp_.signal(&ctx_.node.report->size, Report::size_word(call_.serial, rows));
  }

  /// Whether any rank raised `DispatchArgs::flag`.
  FERRY_WORK bool any_flagged() {
    bool any = false;
    for_each(warp_, call_.capacity < 0 ? shape_.ranks : 0,
             [&](int32_t source) { any = (signature_from(ctx_, source) & Signature::kFlag) != 0 || any; });
    return warp_.ballot(any) != 0;
  }

  /// A call of another shape may have left counts where those of an excluded rank would be.
  FERRY_WORK void clear_excluded_counts() {
    const int32_t length = shape_.experts_per_rank + 1;
    for_each(warp_, shape_.ranks * length, [&](int32_t i) {
      if (ctx_.excluded(i / length)) ctx_.own_head().counts[i] = 0;
    });
    warp_.sync();
  }

  FERRY_WORK void send_counts(Sorter& sorter) {
    for (int32_t first = warp_.index() * Sorter::kScanExperts; first < shape_.expert_numbers();
         first += warp_.num_warps() * Sorter::kScanExperts) {
      sorter.scan_experts(first, [&](int32_t expert, int32_t count) {
        send_count(shape_.rank_of(expert), shape_.local_expert(expert), count);
      });
    }
    for (int32_t rank = warp_.num_warps() - 1 - warp_.index(); rank < shape_.ranks;
         rank += warp_.num_warps()) {
      const int32_t tokens = sorter.scan_rank(rank);
      if (warp_.lane() == 0) send_count(rank, shape_.experts_per_rank, tokens);
    }
  }

  /// See `SlotHead::count`.
  FERRY_WORK void send_count(int32_t rank, int32_t index, int32_t count) {
    if (ctx_.excluded(rank)) return;
    if constexpr (Relay::kAcross) {
      if (rank >= shape_.node_ranks) {
        relay_.counts_for(rank)[index] = count;
        return;
      }
    }
    ctx_.slot(rank).head->count(shape_, ctx_.node.rank, index) = count;
    count_link(ctx_, rank, sizeof count);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
};

}  // namespace ferry
