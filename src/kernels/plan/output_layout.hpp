// Lays out a dispatch's output on the receiving rank, once the counts of all sources have arrived: where each
// source's rows go, and what fills the rows that no token takes. Both modes use it.
#pragma once

#include "kernels/primitives/steps.hpp"

namespace ferry {

/// What all sources send to this rank. Each has `stride` words, which start as in `SlotHead::count`.
struct SourceCounts {
  const int32_t* words;
  int32_t stride;

  FERRY_WORK int32_t of(int32_t source, int32_t index) const { return words[source * stride + index]; }
};

/// For one warp. No sum of the counts may overflow a `Row`. `kUnroll` counts are loaded at once.
template <class Warp, bool kAcross, class Row = int64_t, int kUnroll = 8>
class OutputLayout {
 public:
  FERRY_WORK OutputLayout(WarpContext<Warp>& ctx, const PlanCall& call, SourceCounts counts)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        shape_(call.route.shape),
        counts_(counts),
        limit_(static_cast<Row>(call.capacity < 0 ? kMaxRows : call.capacity)) {}

  /// Fills arrays like those of a route, and the rows that each expert `kept`. Returns the rows needed.
  FERRY_WORK Row compute(int32_t* first_rows, Extent* extents, int32_t* kept) {
    needed_ = shape_.by_expert ? by_expert(first_rows, extents, kept) : by_rank(first_rows, kept);
    return needed_;
  }

  FERRY_WORK RouteTotals totals(int32_t max_tokens) const {
    return {narrow(call_.capacity < 0 ? needed_ : limit_),
            narrow(min(needed_, limit_)),
            narrow(dropped_),
            max_tokens,
            0,
            0,
            false,
            Signature::of_route(ctx_.epoch)};
  }

 private:
  /// Rows are ordered by their source's rank in the group.
  FERRY_WORK int32_t source_at(int32_t rank) const {
    if constexpr (kAcross) return ctx_.cluster().position_of[rank];
    return rank;
  }

  FERRY_WORK int32_t experts() const { return shape_.experts_on(ctx_.node.group_rank); }
  FERRY_WORK int32_t count_from(int32_t source, int32_t expert) const { return counts_.of(source, expert); }

  FERRY_WORK Row topk_entries_for(int32_t expert) const {
    Row sum = 0;
    FERRY_UNROLL_BY(kUnroll)
    for (int32_t source = 0; source < shape_.ranks; ++source) sum += count_from(source, expert);
    return sum;
  }

  /// Rows beyond the limit are dropped or make the call fail, so their numbers may saturate.
  FERRY_WORK static int32_t narrow(Row row) { return static_cast<int32_t>(min(row, Row{kMaxRows})); }

  FERRY_WORK Row by_expert(int32_t* first_rows, Extent* extents, int32_t* kept) {
    const Row expert_rows = call_.route.expert_rows;
    const auto align = static_cast<Row>(call_.align);
    Row count = 0;
    Row padded = 0;
    const Row needed = scan_range(
        warp_, experts(),
        [&](int32_t expert) {
          count = topk_entries_for(expert);
          padded = align == 1 ? count : ceil_div(count, align) * align;
          return expert_rows > 0 ? expert_rows : padded;
        },
        [&](int32_t expert, Row start) {
          const Row limit = expert_rows > 0 ? start + expert_rows : limit_;
          extents[expert] = {narrow(min(start + count, limit)), narrow(min(start + padded, limit))};
          const Row rows = max<Row>(0, min(count, limit - start));
          kept[expert] = narrow(rows);
          dropped_ += count - rows;
          FERRY_UNROLL_BY(kUnroll)
          for (int32_t rank = 0; rank < shape_.ranks; ++rank) {
            const int32_t source = source_at(rank);
            first_rows[source * shape_.experts_per_rank + expert] = narrow(start);
            start += count_from(source, expert);
          }
        });
    if (warp_.ballot(dropped_ != 0) != 0) dropped_ = total(warp_, dropped_);
    return needed;
  }

  FERRY_WORK Row by_rank(int32_t* first_rows, int32_t* kept) {
    const Row needed = scan_range(
        warp_, shape_.ranks,
        [&](int32_t rank) { return Row{count_from(source_at(rank), shape_.experts_per_rank)}; },
        [&](int32_t rank, Row start) { first_rows[source_at(rank)] = narrow(start); });
    dropped_ = max<Row>(0, needed - limit_);
    // When rows are dropped, the top-k entries of those that remain are counted later.
    for_each(warp_, experts(),
             [&](int32_t expert) { kept[expert] = dropped_ == 0 ? narrow(topk_entries_for(expert)) : 0; });
    return needed;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const Shape& shape_;
  SourceCounts counts_;
  const Row limit_;
  Row needed_ = 0;
  Row dropped_ = 0;
};

/// For one warp, which has the counts of all sources. See `Stats::expert_rows`.
template <class Warp>
FERRY_WORK void count_expert_rows(WarpContext<Warp>& ctx, const Shape& shape, SourceCounts counts) {
  for_each(ctx.warp, shape.experts_on(ctx.node.group_rank), [&](int32_t expert) {
    uint64_t rows = 0;
    FERRY_UNROLL
    for (int32_t source = 0; source < shape.ranks; ++source) rows += counts.of(source, expert);
    ctx.warp.add(ctx.state.counters.expert_rows + expert, rows);
  });
}

/// In the rank layout, if rows were dropped: counts one top-k entry of a row that was kept.
template <class Warp>
FERRY_WORK void count_row(Warp& warp, const PlanCall& call, int64_t expert) {
  warp.add(call.out_counts + expert, 1);
  warp.add(call.route.counts + expert, 1);
}

/// For one warp, once the output is laid out: fills `Dispatched::Sources`.
template <class Warp>
FERRY_WORK void describe_sources(WarpContext<Warp>& ctx, const PlanCall& call, SourceCounts counts,
                                 const int32_t* first_rows, RowLimit limit) {
  if (call.sources.counts == nullptr) return;
  const Shape& shape = call.route.shape;
  const int32_t experts = shape.by_expert ? shape.experts_on(ctx.node.group_rank) : 0;
  ctx.warp.sync();
  for_each(ctx.warp, shape.ranks, [&](int32_t rank) {
    call.sources.counts[rank] = counts.of(ctx.position_of(rank), shape.experts_per_rank);
  });
  for_each(ctx.warp, experts * shape.ranks, [&](int32_t i) {
    const int32_t expert = small_quotient(i, shape.ranks);
    const int32_t source = ctx.position_of(i - expert * shape.ranks);
    const int32_t first = min(first_rows[source * shape.experts_per_rank + expert], limit.of(expert));
    call.sources.ranges[2 * i] = min(counts.of(source, expert), limit.of(expert) - first);
    call.sources.ranges[2 * i + 1] = first - expert * limit.expert_rows;
  });
}

/// Calls `visit(first, count)` for this warp's share of the padding rows, and of the `unused` rows. A gap is
/// cut into pieces when there are warps to spare. The last warps are used first, since the first have tasks.
template <class Warp, class Visit>
FERRY_WORK void for_each_gap(WarpContext<Warp>& ctx, const RouteView& route, const Extent* extents,
                             int32_t used, int32_t rows, bool unused, int32_t num_warps, Visit visit) {
  const int32_t experts = route.shape.by_expert ? route.shape.experts_on(ctx.node.group_rank) : 0;
  const int32_t me = ctx.warp.num_warps() - 1 - ctx.warp.index();
  if (me >= num_warps) return;
  const int32_t pieces = small_quotient(num_warps - 1, max(experts, 1)) + 1;
  const int32_t tasks = experts * pieces;
  FERRY_ROLLED
  for (int32_t task = me; task < tasks + (unused && used < rows ? num_warps : 0); task += num_warps) {
    Extent gap{used, rows};
    Part part{task - tasks, num_warps};
    if (task < tasks) {
      const int32_t expert = small_quotient(task, pieces);
      gap = extents[expert];
      if (unused && route.expert_rows > 0) gap.padded_end = (expert + 1) * route.expert_rows;
      part = {task - expert * pieces, pieces};
    }
    if (gap.end == gap.padded_end) continue;
    const auto share = static_cast<int32_t>(ceil_div<uint32_t>(gap.padded_end - gap.end, part.count));
    const int32_t first = gap.end + part.index * share;
    if (first < gap.padded_end) visit(first, min(share, gap.padded_end - first));
  }
}

/// Zeroes those rows. Their scales are zero too, or 1 if the call quantises: a GEMM may need powers of two.
template <class Warp>
FERRY_WORK void pad_rows(WarpContext<Warp>& ctx, const DispatchCall& call, const Extent* extents,
                         int32_t used) {
  if (call.plan.align == 1 && !call.zero_unused) return;
  Warp& warp = ctx.warp;
  const int64_t scale_bytes = call.fields[1].bytes;
  const uint32_t word = call.quantizer.active() ? call.quantizer.ones() : 0;
  for_each_gap(ctx, call.plan.route, extents, used, static_cast<int32_t>(call.rows), call.zero_unused,
               warp.num_warps(), [&](int32_t first, int32_t count) {
                 warp.fill(call.destination_for(first).data, 0, count * call.fields[0].bytes);
                 for (int32_t row = first; row < first + count && scale_bytes > 0; ++row) {
                   const Destination to = call.destination_for(row);
                   for_each(warp, static_cast<int32_t>(scale_bytes), [&](int32_t byte) {
                     to.scales[ScaleMap::within(byte, to.word_stride)] = std::byte(word >> byte % 4 * 8);
                   });
                 }
               });
}

/// For a call that has failed: leaves counts and ids that are safe for later kernels to read.
template <class Warp>
FERRY_WORK void poison_plan(WarpContext<Warp>& ctx, const PlanCall& call) {
  if (call.step != PlanStep::kAll && call.step != PlanStep::kLists) return;
  const Shape& shape = call.route.shape;
  const int32_t rank = ctx.node.group_rank;
  for_each(ctx.warp, shape.experts_on(rank),
           [&](int32_t expert) { call.out_counts[expert] = call.route.counts[expert] = 0; });
  if (call.out_ids != nullptr) {
    call.for_both_ids(0, call.room * shape.cells_per_row(rank),
                      [&](std::byte* ids, int64_t bytes) { ctx.warp.fill(ids, 0xff, bytes); });
  }
  // Calls that are queued already read these before they learn of the failure.
  ctx.warp.fill(reinterpret_cast<std::byte*>(call.route.chosen_anywhere), 0, call.route.tokens * int64_t{4});
  if (ctx.warp.lane() != 0) return;
  *call.route.totals = {};
  *call.out_overflow = -1;
}

}  // namespace ferry
