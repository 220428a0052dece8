// Moving the rows of a combine: partials and finish, in one pass over the route's jobs.
//
// A job for another rank's token sums its rows here and writes that partial into the ring of the
// token's rank. The job for this rank's token t finishes token t - lead; the last `lead` tokens go after
// all jobs. As in dispatch, each wait is for a job at an earlier token.
//
// A rank whose rows lie in its window sends no partials: the token's rank reads those rows in place, as
// it does its own, and rounds their sum as the partial would have been. Each rank decides for itself.
//
// A `Mover` has `fan_in<sum>(count, term_of, output, part)`, which calls `term_of(i)` in lane `i % kLanes`;
// `sum_partials(addend, part)`; and `settle()`, after which a release covers its reads and writes.
#pragma once

#include "kernels/reduce/saved_inputs.hpp"
#include "kernels/reduce/operands.hpp"

namespace ferry {

template <class Team, class Mover>
class Combiner {
 public:
  FERRY_WORK Combiner(Worker<Team>& worker, Mover& mover, const CombineCall& call, Pace pace)
      : terms(worker, call),
        worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        ring_(call.ring),
        me_(worker.node.rank),
        direct_(call.direct_offset != Placement::kStaged),
        batch_(direct_ ? 1 : pace.batch),
        lead_(direct_ ? route_.tokens : lesser(lesser(pace.lead, ring_.places - 1), route_.tokens)) {}

  Terms<Team> terms;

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
        if (job.source == Job::kHole) job.token = -1;
      } else if (team_.lane() < count) {
        job.token = static_cast<int32_t>(route_.tokens - (items - item));
      }
      if (!run_batch<true>(job, count)) return;
    }
  }

  FERRY_WORK bool start() {
    // The jobs go by token, so the first few need nearly every expert.
    if (!terms.await_all_experts()) return false;
    const bool publishes = direct_ && call_.weights != nullptr;
    const bool matches = call_.matches_weights() && call_.turn.sends();
    if (publishes) terms.publish_factors();
    if (matches) CombineInputs<Team>(worker_, call_).match_weights();
    if ((publishes || matches) && !worker_.barrier()) return false;
    terms.send_placements(true);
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
    const bool due = team_.lane() < count && mine.token >= 0;
    const uint32_t partials = team_.ballot(due && mine.source != me_);

    for (uint32_t left = kWithOwn ? team_.ballot(due) : partials; left != 0;) {
      if ((left & partials) != 0) {
        const uint32_t ready =
            left & partials & ~team_.ballot(credit != nullptr && team_.observe(credit) != freed);
        team_.acquire();
        if (ready != 0) send_partials(ready, mine, spot);
        left &= ~ready;
        if (left == 0) break;
        flush();
      }
      const int lane = lowest_bit(left);
      if (!kWithOwn || (partials >> lane & 1) != 0) {
        if (!worker_.await(team_.lane() == lane ? credit : nullptr, freed, mine.source)) return false;
        continue;
      }
      const auto nowhere = [](Choice) -> const std::byte* { return nullptr; };
      if (!finish(team_.shuffle(mine.token, lane), lane, call_.biases, nowhere)) return false;
      left &= left - 1;
    }
    flush();
    return true;
  }

  /// See `Terms::at`. Only a sum that is whole has the biases.
  template <class Remote>
  FERRY_WORK bool finish_alone(int32_t token, Remote remote) {
    if (!finish(token, 0, call_.passes_on() ? call_.biases : 0, remote)) return false;
    flush();
    return true;
  }

  /// For the jobs in `lanes`. A lane's `place` has a record for each seat, in the window of `host`.
  FERRY_WORK void write_partials(uint32_t lanes, const Job& mine, std::byte* place, int32_t host) {
    terms.write_partials(mover_, lanes, mine, {place, static_cast<int32_t>(ring_.record_bytes), 0}, {});
    if ((lanes >> team_.lane() & 1) != 0) {
      worker_.count_link(host, terms.partials_of(mine) * call_.row_bytes + 8);
    }
    for (; call_.has_scalars && lanes != 0; lanes &= lanes - 1) {
      const Job job = team_.shuffle(mine, lowest_bit(lanes));
      std::byte* record = team_.shuffle(place, lowest_bit(lanes)) + job.seat * ring_.record_bytes;
      send_scalars(job, at_offset<float>(record, call_.scalars_offset),
                   team_.shuffle(host, lowest_bit(lanes)));
    }
  }

 private:
  FERRY_WORK void defer(uint32_t lanes, uint64_t* flag, Ring::Spot spot) {
    if ((lanes >> team_.lane() & 1) == 0) return;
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

  FERRY_WORK void send_partials(uint32_t lanes, const Job& mine, Ring::Spot spot) {
    const bool sends = (lanes >> team_.lane() & 1) != 0;
    const int32_t source = sends ? mine.source : me_;
    const Slot slot = worker_.slot(source);
    write_partials(lanes, mine, slot.data + ring_.record_offset(spot, 0), source);
    if (spot.lap > 0) worker_.count_link(source, 8);
    defer(lanes, slot.flags + ring_.seat_flag(spot, mine.seat), spot);
  }

  FERRY_WORK int32_t columns() const { return shape_.columns_on(worker_.node.group_rank); }
  FERRY_WORK float scalar(int64_t row, int32_t column) const {
    return call_.scalars_in[shape_.by_expert ? row : row * columns() + column];
  }

  FERRY_WORK void send_scalars(const Job& job, float* scalars, int32_t host) {
    const int32_t count = shape_.by_expert ? job.count : columns();
    // Across nodes, the source does not know which rows were dropped here.
    if (job.source >= shape_.node_ranks) {
      for_each(team_, shape_.most_columns(), [&](int32_t i) { scalars[i] = 0; });
      team_.sync();
    }
    for (int32_t i = team_.lane(); i < count; i += Team::kLanes) {
      const Target target = shape_.by_expert ? route_.target(job, i) : Target{job.first, i};
      scalars[target.column] = scalar(target.row, target.column);
      worker_.count_link(host, sizeof(float));
    }
  }

  /// With no flag it spares the acquire, which would empty the SM's cache.
  FERRY_WORK bool await(const uint64_t* flag, uint64_t value, int32_t peer) {
    if (team_.ballot(flag != nullptr) == 0) return true;
    if (team_.ballot(flag != nullptr && team_.observe(flag) != value) == 0) {
      team_.acquire();
      return true;
    }
    flush();
    return worker_.await(flag, value, peer);
  }

  FERRY_WORK bool await_term(const Awaited& awaited, Ring::Spot spot) {
    terms.count_read(awaited);
    return await(awaited.flag, stamp(worker_.epoch, spot.lap), awaited.rank);
  }

  template <class Remote>
  FERRY_WORK bool finish(int32_t token, int32_t lane, int32_t biases, Remote remote) {
    if (!terms.placements.receive()) return false;
    if (!know_ring_used_) find_ring_used();
    const Ring::Spot spot = ring_.spot(token);
    const Token choices = terms.token(token, spot);
    const int32_t count = biases + terms.count(choices);
    const auto term_at = [&](int32_t i) {
      return i < biases ? Awaited{terms.bias(token, i)} : terms.at(choices, i - biases, remote);
    };

    // From the back, so that each lane is left with its first term.
    Awaited first;
    FERRY_ROLLED
    for (int32_t base = greater(count - 1, 0) / Team::kLanes * Team::kLanes; base >= 0;
         base -= Team::kLanes) {
      first = term_at(base + team_.lane());
      if (!await_term(first, spot)) return false;
    }
    mover_.template fan_in<Sum::kFinal>(
        count, [&](int32_t i) { return i < Team::kLanes ? first.term : term_at(i).term; },
        call_.output + token * call_.row_bytes, {});
    if (call_.has_scalars) receive_scalars(choices);

    if (!ring_used_ || token + ring_.places >= route_.tokens) return true;
    // A token with no partial may finish before the one that had its place, and must not free it then.
    uint64_t* freed = worker_.slot(me_).flags + ring_.owner_flag(spot);
    if (spot.lap > 0 && team_.ballot(first.term.staged) == 0 &&
        !await(freed, stamp(worker_.epoch, spot.lap - 1), me_)) {
      return false;
    }
    defer(1U << lane, freed, spot);
    return true;
  }

  FERRY_WORK void find_ring_used() {
    ring_used_ = worker_.any_rank([&](int32_t rank) {
      return rank != me_ && terms.placements.of(rank).direct_offset == Placement::kStaged;
    });
    know_ring_used_ = true;
  }

  /// The scalars of the rank of a token's choice `index`, or for this rank those of that choice's row.
  FERRY_WORK float scalar_from(const Token& token, int32_t index, int32_t column) const {
    const Choice choice = token.choices[index];
    const int32_t rank = shape_.rank_of(choice.expert);
    if (rank == me_) return scalar(terms.placements.row_of(choice), column);
    while (!terms.placements.leads(token.choices, index)) --index;
    std::byte* record = worker_.slot(me_).data + ring_.record_offset(token.spot, shape_.seat(rank, index));
    return at_offset<float>(record, call_.scalars_offset)[column];
  }

  FERRY_WORK void receive_scalars(const Token& token) {
    float* out = call_.scalars_out + int64_t{token.index} * shape_.width;
    for (int32_t column = team_.lane(); column < shape_.width; column += Team::kLanes) {
      float sum = 0;
      FERRY_ROLLED
      for (int32_t i = 0; i < (call_.sums_scalars ? token.chosen : 0); ++i) {
        if (terms.placements.leads(token.choices, i) && terms.placements.kept(token.choices[i])) {
          sum += scalar_from(token, i, column);
        }
      }
      out[column] = sum;
    }
    team_.sync();
    for (int32_t i = team_.lane(); i < (call_.sums_scalars ? 0 : token.chosen); i += Team::kLanes) {
      const Choice choice = token.choices[i];
      if (terms.placements.kept(choice)) {
        out[choice.column] = scalar_from(token, i, shape_.local_column(choice));
      }
    }
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Ring& ring_;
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
