// The terms of a combine's sums: where each lies, and when the experts have written it.
#pragma once

#include "protocol/placement.hpp"

namespace ferry {

/// A term of a token's sum, and the flag that says it has arrived.
struct Awaited {
  Term term;
  const uint64_t* flag = nullptr;
};

template <class Team>
class Terms {
 public:
  FERRY_WORK Terms(Worker<Team>& worker, const CombineCall& call)
      : placements(worker, call.route),
        worker_(worker),
        team_(worker.team),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(worker.node.rank) {}

  Placements<Team> placements;

  FERRY_WORK void send_placements(bool flag) {
    placements.send({0, call_.direct_offset, call_.input_stride, {}, 0, call_.weights != nullptr}, 0, flag);
  }

  /// For peers that read this rank's rows in place. The workers share the rows.
  FERRY_WORK void publish_factors() {
    const int64_t step = int64_t{team_.workers()} * Team::kLanes;
    FERRY_UNROLL
    for (int64_t row = team_.worker() * Team::kLanes + team_.lane(); row < call_.rows; row += step) {
      factors(me_)[row] = call_.weights[row];
    }
  }

  FERRY_WORK Term own(int64_t row) const {
    return {call_.input + row * call_.input_stride, call_.weights != nullptr ? call_.weights[row] : 1.0F,
            me_};
  }

  /// The partial of the rank of a token's choice `index`, which stands at its first choice there.
  FERRY_WORK Awaited partial(const Choice* choices, int32_t index, int32_t chosen, Ring::Spot spot) const {
    if (!placements.leads(choices, index) || !placements.takes(choices, index, chosen)) return {};
    const int32_t rank = shape_.rank_of(choices[index].expert);
    const Slot slot = worker_.slot(me_);
    const int32_t seat = shape_.seat(rank, index);
    return {{slot.data + call_.ring.record_offset(spot, seat), 1.0F, rank, true},
            slot.flags + call_.ring.seat_flag(spot, seat)};
  }

  /// What a token's choice `index` adds to its sum.
  FERRY_WORK Awaited of(const Choice* choices, int32_t index, int32_t chosen, Ring::Spot spot) const {
    if (index >= chosen) return {};
    const Choice choice = choices[index];
    const bool leads = placements.leads(choices, index);
    const int32_t rank = shape_.rank_of(choice.expert);
    const Placement& placement = placements.of(rank);
    const int64_t row = placements.row_of(choice);
    if (rank != me_ && placement.direct_offset == Placement::kStaged) {
      return partial(choices, index, chosen, spot);
    }
    if (!placements.kept(choice) || !(leads || shape_.by_expert)) return {};
    if (rank == me_) return {own(row), nullptr};
    const std::byte* rows = worker_.node.windows[rank] + placement.direct_offset;
    return {{rows + row * placement.direct_stride, placement.weighted ? factors(rank)[row] : 1.0F, rank},
            nullptr};
  }

  /// Of a term from `of`.
  FERRY_WORK void count_read(const Term& term) {
    if (term.row == nullptr || term.staged) return;
    worker_.count_link(term.group, call_.row_bytes + (placements.of(term.group).weighted ? 4 : 0));
  }

  /// Collective: whether the experts have written the rows of this lane's job. An acquire must follow.
  FERRY_WORK bool written(const Job& job) const {
    bool all = true;
    FERRY_ROLLED
    for (int32_t i = 0; team_.ballot(all && i < job.count) != 0; ++i) {
      if (all && i < job.count) all = signalled(expert_of(route_.target(job, i).row));
    }
    return all;
  }

  FERRY_WORK bool await_all_experts() {
    return call_.signals == nullptr || worker_.await_experts([&] {
      const int32_t* starts = route_.first_rows_of(worker_.position_of(0));
      bool all = true;
      for_each(team_, experts(), [&](int32_t expert) {
        all = all && (route_.extents[expert].end <= starts[expert] || signalled(expert));
      });
      return team_.ballot(!all) == 0;
    });
  }

 private:
  FERRY_WORK float* factors(int32_t rank) const {
    return at_offset<float>(worker_.node.windows[rank],
                            worker_.node.layout.factors_offset(worker_.slot_index()));
  }

  FERRY_WORK int32_t experts() const { return shape_.experts_on(worker_.node.group_rank); }
  FERRY_WORK bool signalled(int32_t expert) const {
    return team_.observe(call_.signals + expert) == call_.signal_value;
  }

  /// The first whose rows end after this one.
  FERRY_WORK int32_t expert_of(int32_t row) const {
    if (route_.expert_rows > 0) return row / route_.expert_rows;
    int32_t low = 0;
    for (int32_t high = experts() - 1; low < high;) {
      const int32_t middle = (low + high) / 2;
      if (route_.extents[middle].end > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  Worker<Team>& worker_;
  Team& team_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
};

}  // namespace ferry
