// Moving the rows of a combine: partials and finish, in one pass over the route's jobs.
//
// A job for another rank's token sums its rows here and writes that partial into the ring of the
// token's rank. The job for this rank's token t finishes token t - lead; the last `lead` tokens go after
// all jobs. As in dispatch, each wait is for a job at an earlier token.
//
// A rank whose rows lie in its window sends no partials: the token's rank reads those rows in place, as
// it does its own, and rounds their sum as the partial would have been. Each rank decides for itself.
//
// A `Mover` has `fan_in<sum>(count, term_of, output)`, which calls `term_of(i)` in lane `i % kLanes`;
// and `settle()`, after which a release covers its reads and writes.
#pragma once

#include "protocol/placement.hpp"

namespace ferry {

template <class Team, class Mover>
class Combiner {
 public:
  FERRY_WORK Combiner(Worker<Team>& worker, Mover& mover, const CombineCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        ring_(call.ring),
        placements_(worker, call.route),
        me_(worker.node.rank),
        direct_(call.direct_offset != Placement::kStaged),
        batch_(direct_ ? 1 : pace.batch),
        lead_(direct_ ? route_.tokens : lesser(lesser(pace.lead, ring_.places - 1), route_.tokens)) {}

  /// The whole call, within one node. Across nodes a `CombineRelay` paces the steps below.
  FERRY_WORK void run() {
    if (!start()) return;
    const int32_t jobs = direct_ ? 0 : route_.totals->jobs;
    const int64_t items = int64_t{jobs} + lead_;
    for (int64_t first = worker_.take_tickets(batch_); first < items; first = worker_.take_tickets(batch_)) {
      const auto count = static_cast<int32_t>(lesser<int64_t>(batch_, items - first));
      const int64_t item = first + team_.lane();
      Job job{-1, static_cast<int16_t>(me_), 0, 0, 0, 0, 0};
      if (team_.lane() < count && item < jobs) {
        job = team_.load(route_.jobs + item);
        if (job.source == me_) job.token -= lead_;
      } else if (team_.lane() < count) {
        job.token = static_cast<int32_t>(route_.tokens - (items - item));
      }
      if (!run_batch<true>(job, count)) return;
    }
  }

  FERRY_WORK bool start() {
    if (!worker_.begin()) return false;
    if (team_.worker() == 0) worker_.greet(call_.signature);
    if (direct_ && call_.weights != nullptr && !publish_factors()) return false;
    placements_.send({0, call_.direct_offset, call_.input_stride, 0, 0, call_.weights != nullptr}, 0);
    return true;
  }

  FERRY_WORK bool direct() const { return direct_; }

  /// Each lane holds a job, and later its signal, so that one fence serves a run of short jobs. The
  /// signals go out before any wait, since the wait may depend on them.
  template <bool kWithOwn>
  FERRY_WORK bool run_batch(const Job& mine, int32_t count) {
    const Ring::Spot spot = ring_.spot(greater(mine.token, 0));
    const uint64_t* credit = nullptr;
    if (mine.source != me_ && spot.lap > 0) credit = worker_.slot(mine.source).flags + ring_.owner_flag(spot);
    const uint64_t freed = stamp(worker_.epoch, spot.lap - 1);
    const uint32_t blocked = team_.ballot(credit != nullptr && team_.observe(credit) != freed);
    team_.acquire();

    for (int32_t i = 0; i < count; ++i) {
      const Job job = team_.shuffle(mine, i);
      if (job.token < 0) continue;
      if constexpr (kWithOwn) {
        if (job.source == me_) {
          flush();
          if (!finish(job.token, i)) return false;
          continue;
        }
      }
      if (blocked >> i & 1) {
        flush();
        if (!worker_.await(team_.lane() == i ? credit : nullptr, freed, job.source)) return false;
      }
      send_partial(job, i);
    }
    flush();
    return true;
  }

  FERRY_WORK bool finish_alone(int32_t token) {
    if (!finish(token, 0)) return false;
    flush();
    return true;
  }

  /// `record` is in the window of `host`.
  FERRY_WORK void write_partial(const Job& job, std::byte* record, int32_t host) {
    mover_.template fan_in<Sum::kPartial>(
        job.count, [&](int32_t i) { return own_term(route_.target(job, i).row); }, record);
    if (call_.has_scalars) send_scalars(job, at_offset<float>(record, call_.scalars_offset), host);
    if (team_.lane() == 0) worker_.count_link(host, call_.row_bytes + 8);
  }

 private:
  /// A term of a token's sum, and the flag that says it has arrived.
  struct Awaited {
    Term term;
    const uint64_t* flag = nullptr;
  };

  FERRY_WORK float* factors(int32_t rank) const {
    return at_offset<float>(worker_.node.windows[rank], worker_.node.layout.factors_offset());
  }

  FERRY_WORK bool publish_factors() {
    const int64_t step = int64_t{team_.workers()} * Team::kLanes;
    FERRY_UNROLL
    for (int64_t row = team_.worker() * Team::kLanes + team_.lane(); row < call_.rows; row += step) {
      factors(me_)[row] = call_.weights[row];
    }
    return worker_.barrier();
  }

  FERRY_WORK void defer(int32_t lane, uint64_t* flag, Ring::Spot spot) {
    if (team_.lane() != lane) return;
    flag_ = flag;
    lap_ = spot.lap;
  }

  FERRY_WORK void flush() {
    if (team_.ballot(flag_ != nullptr) == 0) return;
    mover_.settle();
    team_.release();
    if (flag_ != nullptr) team_.signal(flag_, stamp(worker_.epoch, lap_));
    flag_ = nullptr;
  }

  FERRY_WORK Term own_term(int64_t row) const {
    return {call_.input + row * call_.input_stride, call_.weights != nullptr ? call_.weights[row] : 1.0F,
            me_};
  }

  FERRY_WORK void send_partial(const Job& job, int32_t lane) {
    const Slot slot = worker_.slot(job.source);
    const Ring::Spot spot = ring_.spot(job.token);
    write_partial(job, slot.data + ring_.record_offset(spot, job.seat), job.source);
    if (team_.lane() == 0 && spot.lap > 0) worker_.count_link(job.source, 8);
    defer(lane, slot.flags + ring_.seat_flag(spot, job.seat), spot);
  }

  FERRY_WORK int32_t columns() const { return shape_.columns_on(worker_.node.group_rank); }
  FERRY_WORK float scalar(int64_t row, int32_t column) const {
    return call_.scalars_in[shape_.by_expert ? row : row * columns() + column];
  }

  FERRY_WORK void send_scalars(const Job& job, float* scalars, int32_t host) {
    const int32_t count = shape_.by_expert ? job.count : columns();
    for (int32_t i = team_.lane(); i < count; i += Team::kLanes) {
      const Target target = shape_.by_expert ? route_.target(job, i) : Target{job.first, i};
      scalars[target.column] = scalar(target.row, target.column);
      worker_.count_link(host, sizeof(float));
    }
  }

  /// What a token's choice `index` adds to its sum. A rank's partial stands at its first choice.
  FERRY_WORK Awaited term_of(const Choice* choices, int32_t index, int32_t chosen, Ring::Spot spot) const {
    if (index >= chosen) return {};
    const Choice choice = choices[index];
    const bool leads = placements_.leads(choices, index);
    const int32_t rank = shape_.rank_of(choice.expert);
    const Placement& placement = placements_.of(rank);
    const int64_t row = placements_.row_of(choice);
    if (rank != me_ && placement.direct_offset == Placement::kStaged) {
      if (!leads || !placements_.takes(choices, index, chosen)) return {};
      const Slot slot = worker_.slot(me_);
      const int32_t seat = shape_.seat(rank, index);
      return {{slot.data + ring_.record_offset(spot, seat), 1.0F, rank, true},
              slot.flags + ring_.seat_flag(spot, seat)};
    }
    if (row >= placement.rows || !(leads || shape_.by_expert)) return {};
    if (rank == me_) return {own_term(row), nullptr};
    const std::byte* rows = worker_.node.windows[rank] + placement.direct_offset;
    return {{rows + row * placement.direct_stride, placement.weighted ? factors(rank)[row] : 1.0F, rank},
            nullptr};
  }

  FERRY_WORK bool await_term(const Awaited& awaited, Ring::Spot spot) {
    if (awaited.term.row != nullptr && !awaited.term.staged) {
      worker_.count_link(awaited.term.group,
                         call_.row_bytes + (placements_.of(awaited.term.group).weighted ? 4 : 0));
    }
    return worker_.await(awaited.flag, stamp(worker_.epoch, spot.lap), awaited.term.group);
  }

  FERRY_WORK bool finish(int32_t token, int32_t lane) {
    if (!placements_.receive(call_.signature)) return false;
    if (!know_ring_used_) find_ring_used();
    const Choice* choices = route_.choices_of(token);
    const int32_t chosen = route_.chosen[token];
    const Ring::Spot spot = ring_.spot(token);

    const Awaited first = term_of(choices, team_.lane(), chosen, spot);
    if (!await_term(first, spot)) return false;
    for (int32_t base = Team::kLanes; base < chosen; base += Team::kLanes) {
      if (!await_term(term_of(choices, base + team_.lane(), chosen, spot), spot)) return false;
    }
    mover_.template fan_in<Sum::kFinal>(
        chosen,
        [&](int32_t i) { return i < Team::kLanes ? first.term : term_of(choices, i, chosen, spot).term; },
        call_.output + token * call_.row_bytes);
    if (call_.has_scalars) receive_scalars(token, spot);

    if (!ring_used_ || token + ring_.places >= route_.tokens) return true;
    // A token with no partial may finish before the one that had its place, and must not free it then.
    uint64_t* freed = worker_.slot(me_).flags + ring_.owner_flag(spot);
    if (spot.lap > 0 && team_.ballot(first.term.staged) == 0 &&
        !worker_.await(freed, stamp(worker_.epoch, spot.lap - 1), me_)) {
      return false;
    }
    defer(lane, freed, spot);
    return true;
  }

  FERRY_WORK void find_ring_used() {
    ring_used_ = worker_.any_rank([&](int32_t rank) {
      return rank != me_ && placements_.of(rank).direct_offset == Placement::kStaged;
    });
    know_ring_used_ = true;
  }

  FERRY_WORK void receive_scalars(int32_t token, Ring::Spot spot) {
    float* out = call_.scalars_out + int64_t{token} * shape_.width;
    for (int32_t column = team_.lane(); column < shape_.width; column += Team::kLanes) out[column] = 0;
    team_.sync();
    const Choice* choices = route_.choices_of(token);
    for (int32_t i = team_.lane(); i < route_.chosen[token]; i += Team::kLanes) {
      const Choice choice = choices[i];
      if (!placements_.kept(choice)) continue;
      const int32_t rank = shape_.rank_of(choice.expert);
      int32_t first = i;
      while (!placements_.leads(choices, first)) --first;
      std::byte* record = worker_.slot(me_).data + ring_.record_offset(spot, shape_.seat(rank, first));
      const int32_t column = shape_.local_column(choice);
      out[choice.column] = rank == me_ ? scalar(placements_.row_of(choice), column)
                                       : at_offset<float>(record, call_.scalars_offset)[column];
    }
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Ring& ring_;
  Placements<Team> placements_;
  const int32_t me_;
  const bool direct_;
  const int32_t batch_;
  const int32_t lead_;
  bool know_ring_used_ = false;
  bool ring_used_ = false;
  uint64_t* flag_ = nullptr;  ///< This lane's deferred signal.
  int32_t lap_ = 0;
};

}  // namespace ferry
