// How a token's rank learns where its rows lie on the experts' ranks: to read them in place, and to
// wait for none that was dropped. The experts' ranks say so in each call that needs it, because saying
// it while planning would cost every dispatch a second round trip.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

template <class Team>
class Placements {
 public:
  FERRY_WORK Placements(Worker<Team>& worker, const RouteView& route)
      : worker_(worker), team_(worker.team), route_(route), shape_(route.shape) {}

  /// The workers share the ranks, and send `placement` to each that has more than `least_tokens`. It needs
  /// no `flag` if the greeting comes after it.
  FERRY_WORK void send(Placement placement, int32_t least_tokens, bool flag = true) {
    const int32_t me = worker_.node.rank;
    const int32_t bins = shape_.by_expert ? shape_.experts_on(worker_.node.group_rank) : 1;
    for (int32_t rank = team_.workers() - 1 - team_.worker(); rank < shape_.node_ranks;
         rank += team_.workers()) {
      if (route_.source_tokens[rank] <= least_tokens) continue;
      if (worker_.skips && team_.ballot(worker_.to_skip(rank)) != 0) continue;
      SlotHead& head = *worker_.slot(rank).head;
      for_each(team_, bins, [&](int32_t bin) {
        head.first_rows[me * shape_.bins_per_rank() + bin] = route_.first_rows_of(rank)[bin];
      });
      Placement& theirs = head.placements[me];
      if (team_.lane() == 0) {
        theirs.direct_offset = placement.direct_offset;
        theirs.direct_stride = placement.direct_stride;
        theirs.factors_offset = placement.factors_offset;
        theirs.limit = route_.limit();
        theirs.dropped = route_.totals->dropped != 0;
        worker_.count_link(rank, bins * int64_t{4} + int64_t{sizeof(Placement)});
      }
      if (!flag) continue;
      team_.release();
      if (team_.lane() == 0) team_.signal(&theirs.stamp, stamp(worker_.epoch));
    }
  }

  /// Must precede the methods below.
  FERRY_WORK bool receive() {
    received_ = received_ || (worker_.meet() && worker_.await_ranks([&](int32_t rank) {
                  return team_.observe(&of(rank).stamp) == stamp(worker_.epoch);
                }));
    return received_;
  }

  FERRY_WORK void prefetch() const {
    team_.prefetch(worker_.inbox().placements, shape_.node_ranks * int32_t{sizeof(Placement)} + 127);
    team_.prefetch(worker_.inbox().first_rows, shape_.node_ranks * shape_.bins_per_rank() * 4 + 127);
  }

  FERRY_WORK const Placement& of(int32_t rank) const { return worker_.inbox().placements[rank]; }

  FERRY_WORK int64_t row_of(Choice choice) const {
    return int64_t{worker_.inbox().first_rows[shape_.bin_of(choice.expert)]} + choice.position;
  }

  FERRY_WORK bool kept(Choice choice) const {
    const int32_t rank = shape_.rank_of(choice.expert);
    return !worker_.skipped(rank) && row_of(choice) < of(rank).limit.of(shape_.local_expert(choice.expert));
  }

  /// Whether a token's choice `index` is its first on its rank.
  FERRY_WORK bool leads(const Choice* choices, int32_t index) const {
    return index == 0 || shape_.rank_of(choices[index - 1].expert) != shape_.rank_of(choices[index].expert);
  }

  /// Whether the rank whose choices start at `first` has a job for the token.
  FERRY_WORK bool takes(const Choice* choices, int32_t first, int32_t chosen) const {
    const int32_t rank = shape_.rank_of(choices[first].expert);
    if (!of(rank).dropped && !worker_.skipped(rank)) return true;
    FERRY_ROLLED
    for (int32_t i = first; i < chosen && shape_.rank_of(choices[i].expert) == rank; ++i) {
      if (kept(choices[i])) return true;
    }
    return false;
  }

 private:
  Worker<Team>& worker_;
  Team& team_;
  const RouteView& route_;
  const Shape& shape_;
  bool received_ = false;
};

}  // namespace ferry
