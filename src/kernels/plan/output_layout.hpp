// A dispatch's output: where each source's rows go, and what fills the rows that no token does.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// For one worker, which has the counts of all sources as `SlotHead::count` orders them. No sum of them may
/// overflow a `Row`.
template <class Team, bool kAcross, class Row = int64_t>
class Arranger {
 public:
  FERRY_WORK Arranger(Worker<Team>& worker, const PlanCall& call, const int32_t* counts)
      : worker_(worker),
        team_(worker.team),
        call_(call),
        shape_(call.route.shape),
        counts_(counts),
        limit_(static_cast<Row>(call.capacity < 0 ? kMaxRows : call.capacity)) {}

  /// Fills arrays like the route's, and the rows that each expert `kept`. Returns the rows needed.
  FERRY_WORK Row arrange(int32_t* first_rows, Extent* extents, int32_t* kept) {
    needed_ = shape_.by_expert ? by_expert(first_rows, extents, kept) : by_rank(first_rows, kept);
    return needed_;
  }

  FERRY_WORK RouteTotals totals(int32_t most_tokens) const {
    return {narrow(call_.capacity < 0 ? needed_ : limit_),
            narrow(lesser(needed_, limit_)),
            narrow(dropped_),
            most_tokens,
            0,
            0,
            false};
  }

 private:
  /// Rows are ordered by their source's rank in the group.
  FERRY_WORK int32_t source_at(int32_t rank) const {
    if constexpr (kAcross) return worker_.cluster().position_of[rank];
    return rank;
  }

  FERRY_WORK int32_t experts() const { return shape_.experts_on(worker_.node.group_rank); }
  FERRY_WORK int32_t count_from(int32_t source, int32_t expert) const {
    return counts_[shape_.count_index(source, expert)];
  }

  FERRY_WORK Row choices_for(int32_t expert) const {
    Row sum = 0;
    FERRY_UNROLL
    for (int32_t source = 0; source < shape_.ranks; ++source) sum += count_from(source, expert);
    return sum;
  }

  /// Rows beyond the limit are dropped or make the call fail, so their numbers may saturate.
  FERRY_WORK static int32_t narrow(Row row) { return static_cast<int32_t>(lesser(row, Row{kMaxRows})); }

  FERRY_WORK Row by_expert(int32_t* first_rows, Extent* extents, int32_t* kept) {
    const Row expert_rows = call_.route.expert_rows;
    const auto align = static_cast<Row>(call_.align);
    Row count = 0;
    Row padded = 0;
    const Row needed = scan_range(
        team_, experts(),
        [&](int32_t expert) {
          count = choices_for(expert);
          padded = align == 1 ? count : ceil_div(count, align) * align;
          return expert_rows > 0 ? expert_rows : padded;
        },
        [&](int32_t expert, Row start) {
          const Row limit = expert_rows > 0 ? start + expert_rows : limit_;
          extents[expert] = {narrow(lesser(start + count, limit)), narrow(lesser(start + padded, limit))};
          const Row rows = greater<Row>(0, lesser(count, limit - start));
          kept[expert] = narrow(rows);
          dropped_ += count - rows;
          FERRY_UNROLL
          for (int32_t rank = 0; rank < shape_.ranks; ++rank) {
            const int32_t source = source_at(rank);
            first_rows[source * shape_.experts_per_rank + expert] = narrow(start);
            start += count_from(source, expert);
          }
        });
    if (team_.ballot(dropped_ != 0) != 0) dropped_ = total(team_, dropped_);
    return needed;
  }

  FERRY_WORK Row by_rank(int32_t* first_rows, int32_t* kept) {
    const Row needed = scan_range(
        team_, shape_.ranks,
        [&](int32_t rank) { return Row{count_from(source_at(rank), shape_.experts_per_rank)}; },
        [&](int32_t rank, Row start) { first_rows[source_at(rank)] = narrow(start); });
    dropped_ = greater<Row>(0, needed - limit_);
    // When rows are dropped, the choices of those that remain are counted later.
    for_each(team_, experts(),
             [&](int32_t expert) { kept[expert] = dropped_ == 0 ? narrow(choices_for(expert)) : 0; });
    return needed;
  }

  Worker<Team>& worker_;
  Team& team_;
  const PlanCall& call_;
  const Shape& shape_;
  const int32_t* counts_;
  const Row limit_;
  Row needed_ = 0;
  Row dropped_ = 0;
};

/// For one worker, which has the counts of all sources. See `Stats::expert_rows`.
template <class Team>
FERRY_WORK void tally_experts(Worker<Team>& worker, const Shape& shape, const int32_t* counts) {
  for_each(worker.team, shape.experts_on(worker.node.group_rank), [&](int32_t expert) {
    uint64_t rows = 0;
    FERRY_ROLLED
    for (int32_t source = 0; source < shape.ranks; ++source) {
      rows += counts[shape.count_index(source, expert)];
    }
    worker.team.add(worker.state.tallies.expert_rows + expert, rows);
  });
}

/// In the rank layout, if rows were dropped: counts one choice of a row that was kept.
template <class Team>
FERRY_WORK void count_row(Team& team, const PlanCall& call, int64_t expert) {
  team.add(call.out_counts + expert, 1);
  team.add(call.route.counts + expert, 1);
}

/// For the worker that arranged the output: see `Dispatched::Sources`.
template <class Team>
FERRY_WORK void describe_sources(Worker<Team>& worker, const PlanCall& call, const int32_t* counts,
                                 const int32_t* first_rows, RowLimit limit) {
  if (call.sources.counts == nullptr) return;
  const Shape& shape = call.route.shape;
  const int32_t experts = shape.by_expert ? shape.experts_on(worker.node.group_rank) : 0;
  worker.team.sync();
  for_each(worker.team, shape.ranks, [&](int32_t rank) {
    call.sources.counts[rank] = counts[shape.count_index(worker.position_of(rank), shape.experts_per_rank)];
  });
  for_each(worker.team, experts * shape.ranks, [&](int32_t i) {
    const int32_t expert = small_quotient(i, shape.ranks);
    const int32_t source = worker.position_of(i - expert * shape.ranks);
    const int32_t first = lesser(first_rows[source * shape.experts_per_rank + expert], limit.of(expert));
    call.sources.ranges[2 * i] = lesser(counts[shape.count_index(source, expert)], limit.of(expert) - first);
    call.sources.ranges[2 * i + 1] = first - expert * limit.expert_rows;
  });
}

/// Calls `visit(first, count)` for this worker's share of the padding rows, and of the `unused` ones. A gap
/// is cut into pieces when there are workers to spare. Those from the far end go first: the others have jobs.
template <class Team, class Visit>
FERRY_WORK void for_each_gap(Worker<Team>& worker, const RouteView& route, const Extent* extents,
                             int32_t used, int32_t rows, bool unused, int32_t workers, Visit visit) {
  const int32_t experts = route.shape.by_expert ? route.shape.experts_on(worker.node.group_rank) : 0;
  const int32_t me = worker.team.workers() - 1 - worker.team.worker();
  if (me >= workers) return;
  const int32_t pieces = small_quotient(workers - 1, greater(experts, 1)) + 1;
  const int32_t tasks = experts * pieces;
  FERRY_ROLLED
  for (int32_t task = me; task < tasks + (unused && used < rows ? workers : 0); task += workers) {
    Extent gap{used, rows};
    Part part{task - tasks, workers};
    if (task < tasks) {
      const int32_t expert = small_quotient(task, pieces);
      gap = extents[expert];
      if (unused && route.expert_rows > 0) gap.padded_end = (expert + 1) * route.expert_rows;
      part = {task - expert * pieces, pieces};
    }
    if (gap.end == gap.padded_end) continue;
    const auto share = static_cast<int32_t>(ceil_div<uint32_t>(gap.padded_end - gap.end, part.count));
    const int32_t first = gap.end + part.index * share;
    if (first < gap.padded_end) visit(first, lesser(share, gap.padded_end - first));
  }
}

/// Such rows are zero, and their scales too unless the call made them: a GEMM may insist on powers of two.
template <class Team>
FERRY_WORK void pad_rows(Worker<Team>& worker, const DispatchCall& call, const Extent* extents,
                         int32_t used) {
  if (call.plan.align == 1 && !call.zero_unused) return;
  Team& team = worker.team;
  const int64_t scale_bytes = call.fields[1].bytes;
  const uint32_t word = call.quantizer.active() ? call.quantizer.ones() : 0;
  for_each_gap(worker, call.plan.route, extents, used, static_cast<int32_t>(call.rows), call.zero_unused,
               team.workers(), [&](int32_t first, int32_t count) {
                 team.fill(call.outlet_for(first).data, 0, count * call.fields[0].bytes);
                 for (int32_t row = first; row < first + count && scale_bytes > 0; ++row) {
                   const Outlet to = call.outlet_for(row);
                   for_each(team, static_cast<int32_t>(scale_bytes), [&](int32_t byte) {
                     to.scales[ScaleMap::within(byte, to.word_stride)] = std::byte(word >> byte % 4 * 8);
                   });
                 }
               });
}

/// Leaves outputs that no consumer of a failed call can trip over.
template <class Team>
FERRY_WORK void spoil_plan(Worker<Team>& worker, const PlanCall& call) {
  if (call.step != PlanStep::kAll && call.step != PlanStep::kLists) return;
  const Shape& shape = call.route.shape;
  const int32_t rank = worker.node.group_rank;
  for_each(worker.team, shape.experts_on(rank),
           [&](int32_t expert) { call.out_counts[expert] = call.route.counts[expert] = 0; });
  if (call.out_ids != nullptr) {
    const int64_t bytes = call.room * shape.cells_per_row(rank) * call.id_bytes();
    call.for_both_ids([&](std::byte* ids) { worker.team.fill(ids, 0xff, bytes); });
  }
  // Calls that are queued already read these before they learn of the failure.
  worker.team.fill(reinterpret_cast<std::byte*>(call.route.chosen_anywhere), 0,
                   call.route.tokens * int64_t{4});
  if (worker.team.lane() != 0) return;
  *call.route.totals = {};
  *call.out_overflow = -1;
}

}  // namespace ferry
