// The part of a dispatch's receive half on the fast path that needs only the summaries. Each block lays out
// the output for itself. The summaries come before the packets are whole, so this is done while the headers
// are on their way.
#pragma once

#include "kernels/low_latency/dispatch_send.hpp"
#include "kernels/low_latency/fast/step.hpp"
#include "kernels/plan/output_layout.hpp"

namespace ferry {

template <class Warp>
FERRY_OUT_OF_LINE void pad_rows_out_of_line(WarpArgument<Warp> warp, const Node& node,
                                            const DispatchCall& call) {
  WarpContext<Warp> ctx(warp, node, call.plan.halves);
  const LayoutScratch& scratch = *at_offset<LayoutScratch>(warp.scratch(), 0);
  pad_rows(ctx, call, scratch.extents, scratch.totals.used_rows);
}

template <class Warp>
class FastLayout {
 public:
  /// `given` is the call as the kernel got it. `tagged` says whether this rank's own tokens are.
  FERRY_WORK FastLayout(FastStep<Warp>& step, const DispatchCall& call, const DispatchCall& given,
                        bool tagged)
      : step_(step),
        ctx_(step.ctx),
        warp_(ctx_.warp),
        call_(call),
        given_(given),
        plan_(call.plan),
        route_(call.plan.route),
        shape_(route_.shape),
        scratch_(*at_offset<LayoutScratch>(warp_.scratch(), 0)),
        counts_{scratch_.summaries, call.summary.words},
        me_(ctx_.node.rank),
        tagged_(tagged) {}

  FERRY_WORK int32_t batch_of(int32_t source) const { return counts_.of(source, Summary::batch_at(shape_)); }
  FERRY_WORK int32_t tokens_of(int32_t source) const { return batch_of(source) & (Summary::kTagged - 1); }
  FERRY_WORK uint32_t mask_of(int32_t source, int32_t tile) const {
    return static_cast<uint32_t>(counts_.of(source, Summary::masks_at(shape_) + tile));
  }

  /// For one warp: copies the summaries to scratch memory. A rank with few tokens expects the same of the
  /// others, whose headers then come first, so it waits for those too.
  FERRY_WORK bool await_summaries() {
    constexpr int32_t kInFlight = 5;
    const uint32_t tag = tag_of(ctx_.epoch);
    const int32_t units = shape_.ranks * call_.summary.units();
    const Tagged* from = at_offset<Tagged>(ctx_.slot(me_).tagged, 0);
    Deadline deadline;
    FERRY_ROLLED
    for (int32_t base = 0; base < units;) {
      Tagged got[kInFlight];
      const auto unit = [&](int32_t i) { return min(base + i * Warp::kLanes + warp_.lane(), units - 1); };
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) got[i] = warp_.load_atomic(from + unit(i));
      const Headers headers = step_.look(plan_.signature);
      if (headers == Headers::kUnusual) return false;
      int32_t missing = -1;
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (got[i].tag != tag) missing = unit(i);
        if (base + i * Warp::kLanes + warp_.lane() >= units) continue;
        for (int32_t word = 0; word < 3; ++word) {
          scratch_.summaries[unit(i) * 3 + word] = static_cast<int32_t>(got[i].words[word]);
        }
      }
      if (warp_.ballot(missing >= 0) == 0 && (!tagged_ || headers < Headers::kMissing)) {
        base += kInFlight * Warp::kLanes;
      } else if (!step_.keep_waiting(deadline, [&] {
                   return missing < 0 ? kNobody : small_quotient(missing, call_.summary.units());
                 })) {
        return false;
      }
    }
    tagged_ ? warp_.acquire() : warp_.sync();
    return true;
  }

  /// For the same warp. Returns false if a summary is of another call, or if rows would be dropped.
  FERRY_WORK bool lay_out() {
    int32_t max_tokens = 0;
    int32_t other_call = 0;
    int32_t batches = 0;
    const int32_t tokens = scan_range(
        warp_, shape_.ranks, [&](int32_t source) { return counts_.of(source, shape_.experts_per_rank); },
        [&](int32_t source, int32_t before) {
          scratch_.tokens_before[source] = before;
          max_tokens = max(max_tokens, tokens_of(source));
          batches |= batch_of(source);
          other_call |=
              counts_.of(source, Summary::signature_at(shape_)) ^ Summary::word_for(plan_.signature);
        });
    if (warp_.ballot(other_call != 0) != 0) return false;
    any_tagged_ = warp_.ballot(batches >= Summary::kTagged) != 0;
    max_tokens = maximum(warp_, max_tokens);
    const auto capacity = static_cast<int32_t>(plan_.capacity);
    RouteTotals totals{capacity, tokens, max(0, tokens - capacity),      max_tokens, 0,
                       0,        false,  Signature::of_route(ctx_.epoch)};
    if (shape_.by_expert) {
      OutputLayout<Warp, false, int32_t, 1> output(ctx_, plan_, counts_);
      output.compute(scratch_.first_rows, scratch_.extents, scratch_.kept);
      totals = output.totals(max_tokens);
    }
    totals.tasks = max_tokens * shape_.ranks;
    totals.has_holes = true;
    if (warp_.lane() == 0) {
      scratch_.totals = totals;
      scratch_.tokens_before[shape_.ranks] = tokens;
    }
    return totals.dropped == 0;
  }

  /// For that warp, afterwards: whether any rank's tokens are tagged.
  FERRY_WORK bool any_tagged() const { return any_tagged_; }

  FERRY_WORK void write_cell(int64_t cell, int32_t id, float weight) {
    if (plan_.weighted) plan_.out_weights[cell] = weight;
    if (!shape_.by_expert) plan_.write_id(cell, id);
  }

  /// For all warps: writes the holes among the tasks, the cells and rows that no token fills, and the layout.
  FERRY_WORK void write_what_no_token_does() {
    const RouteTotals& totals = scratch_.totals;
    const int32_t thread = from_last() * Warp::kLanes + warp_.lane();
    const int32_t threads = warp_.num_warps() * Warp::kLanes;
    FERRY_ROLLED
    for (int32_t index = thread; index < totals.tasks; index += threads) {
      const int32_t token = small_quotient(index, shape_.ranks);
      const int32_t source = source_in_turn(shape_, me_, index - token * shape_.ranks);
      // The planner has written the tasks of this rank's own tokens that stay away.
      if (token >= tokens_of(source) ||
          (source != me_ && (mask_of(source, token >> 5) >> (token & 31) & 1) == 0)) {
        warp_.store(route_.tasks + index, {token, Task::kHole, 0, 0, 0, 0, 0});
      }
    }
    const int64_t cells = shape_.cells_per_row(me_);
    FERRY_ROLLED
    for (int64_t cell = totals.used_rows * cells + thread; cell < totals.rows * cells; cell += threads) {
      write_cell(cell, -1, 0);
    }
    FERRY_ROLLED
    for (int32_t expert = from_last(); shape_.by_expert && expert < experts(); expert += warp_.num_warps()) {
      const Extent extent = scratch_.extents[expert];
      const int32_t end = route_.expert_rows > 0 ? (expert + 1) * route_.expert_rows : extent.padded_end;
      FERRY_ROLLED
      for (int32_t row = extent.end + warp_.lane(); plan_.weighted && row < end; row += Warp::kLanes) {
        plan_.out_weights[row] = 0;
      }
    }
    FERRY_ROLLED
    for (int32_t bin = thread; bin < shape_.ranks * shape_.bins_per_rank(); bin += threads) {
      route_.first_rows[bin] = first_rows()[bin];
      if (bin < shape_.ranks) route_.source_tokens[bin] = tokens_of(bin);
      if (bin > 0) continue;
      *route_.totals = totals;
      *plan_.out_overflow = 0;
    }
    warp_.sync();
    if (from_last() == min(1, warp_.num_warps() - 1)) {
      describe_sources(ctx_, plan_, counts_, first_rows(), {totals.rows, route_.expert_rows});
    }
    if (plan_.align > 1 || call_.zero_unused) pad_rows_out_of_line<Warp>(warp_, ctx_.node, given_);
    warp_.sync();
  }

  /// For all warps: writes the experts' counts, and adds the call to the statistics.
  FERRY_WORK void count_call() {
    if (from_last() != 0) return;
    count_experts();
    if (!call_.pushes()) count_packets();
  }

 private:
  /// The last warps are the least likely to have rows, so they get the other jobs.
  FERRY_WORK int32_t from_last() const { return warp_.num_warps() - 1 - warp_.index(); }
  FERRY_WORK int32_t experts() const { return shape_.experts_on(me_); }
  FERRY_WORK const int32_t* first_rows() const {
    return shape_.by_expert ? scratch_.first_rows : scratch_.tokens_before;
  }

  FERRY_WORK void count_packets() {
    const int64_t token_bytes =
        shape_.num_topk * int64_t{sizeof(Packet::Entry)} + call_.fields[0].bytes + call_.fields[1].bytes;
    for_each(warp_, shape_.ranks, [&](int32_t source) {
      if (batch_of(source) >= Summary::kTagged) return;
      count_link(ctx_, source, counts_.of(source, shape_.experts_per_rank) * token_bytes);
    });
  }

  FERRY_WORK void count_experts() {
    for_each(warp_, experts(), [&](int32_t expert) {
      int32_t rows = shape_.by_expert ? scratch_.kept[expert] : 0;
      FERRY_ROLLED
      for (int32_t source = 0; !shape_.by_expert && source < shape_.ranks; ++source) {
        rows += counts_.of(source, expert);
      }
      plan_.out_counts[expert] = route_.counts[expert] = rows;
      if (shape_.by_expert) route_.extents[expert] = scratch_.extents[expert];
      warp_.add(ctx_.state.counters.expert_rows + expert, static_cast<uint64_t>(rows));
    });
  }

  FastStep<Warp>& step_;
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const DispatchCall& call_;
  const DispatchCall& given_;
  const PlanCall& plan_;
  const RouteView& route_;
  const Shape& shape_;
  LayoutScratch& scratch_;
  const SourceCounts counts_;
  const int32_t me_;
  const bool tagged_;
  bool any_tagged_ = true;
};

}  // namespace ferry
