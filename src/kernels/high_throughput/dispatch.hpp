// Moving the rows of a dispatch: publish and gather, in one pass over the route's jobs.
//
// A job for another rank's token t gathers it. The job for this rank's token t publishes token
// t + lead, and writes its rows on this rank from the same read; the first `lead` tokens go before all
// jobs. A gather waits for a publish that lies `lead` tokens back, and a publish for gathers that lie
// `places - lead` tokens back. Workers take the jobs in order, so the earliest unfinished job on any
// rank can always run.
//
// A `Mover` has `fan_out(spread)`, which returns once it has read each lane's row; `settle(wrote)`, after
// which a release covers the reads and, if asked, the writes; and `drain()`, for the end.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/plan/row_offsets.hpp"

namespace ferry {

template <class Team, class Mover>
class Dispatcher {
 public:
  FERRY_WORK Dispatcher(Worker<Team>& worker, Mover& mover, const DispatchCall& call, Pace pace)
      : worker_(worker),
        team_(worker.team),
        mover_(mover),
        call_(call),
        route_(call.plan.route),
        ring_(call.ring),
        placements_(worker, call.plan.route),
        me_(worker.node.rank),
        batch_(pace.batch),
        lead_(lesser(lesser(pace.lead, ring_.places - 1), route_.tokens)) {}

  /// The whole call, within one node. Across nodes a `DispatchRelay` paces the steps below.
  FERRY_WORK void run() {
    if (!start()) return;
    const int64_t items = this->items();
    for (int64_t first = worker_.take_tickets(batch_); first < items; first = worker_.take_tickets(batch_)) {
      const int64_t item = first + team_.lane();
      if (!move(team_.lane() < batch_ && item < items ? spread_of(job_at(item)) : Spread{})) return;
    }
    flush();
    zero_gaps();
  }

  FERRY_WORK bool start() {
    placements_.send({0, Placement::kStaged, 0, 0, {}, false}, ring_.places);
    // Until it has greeted, a peer may be pushing a parcel into the ring.
    return !worker_.node.push || worker_.meet();
  }

  FERRY_WORK int64_t items() const { return int64_t{lead_} + route_.totals->jobs; }

  /// The first `lead` items stand for this rank's tokens before the first.
  FERRY_WORK Job job_at(int64_t item) const {
    if (item >= lead_) return team_.load(route_.jobs + item - lead_);
    return {static_cast<int32_t>(item - lead_), static_cast<int16_t>(me_), 0, 0, 0, 0, 0};
  }

  FERRY_WORK Spread spread_of(const Job& job) const {
    if (job.source == Job::kHole) return {};
    if (job.source != me_) return {true, job, record(job), nullptr};
    if (job.token + lead_ >= route_.tokens) return {};
    const Job own = team_.load(route_.own + job.token + lead_);
    return {true, own, nullptr, own.shared ? record(own) : nullptr};
  }

  /// Moves whichever lanes' rows are ready, until all are moved: one may be waiting for another.
  FERRY_WORK bool move(Spread spread) {
    const Job& job = spread.job;
    const bool own = job.source == me_;
    const Ring::Spot spot = ring_.spot(job.token);
    bool pending = spread.active;
    if (team_.ballot(pending && !own) != 0 && !worker_.meet()) return false;
    if (team_.ballot(pending && own && spot.lap > 0) != 0 && !placements_.receive()) {
      return false;
    }

    uint64_t* flags = worker_.slot(pending ? job.source : me_).flags;  // An absent rank has no window.
    uint64_t* flag = flags + (own ? ring_.owner_flag(spot) : ring_.seat_flag(spot, job.seat));
    const uint64_t value = stamp(worker_.epoch, spot.lap);
    // Only a place that a later token takes has to be handed on.
    const bool signals =
        pending && (spread.stage != nullptr || job.token + ring_.places < route_.source_tokens[job.source]);

    for (Patience patience; team_.ballot(pending) != 0;) {
      int32_t blocker = kNobody;
      if (pending && own) {
        blocker = holder_of_place(job.token, spot);
      } else if (pending && team_.observe(flags + ring_.owner_flag(spot)) != value) {
        blocker = job.source;
      }
      spread.active = pending && blocker == kNobody;
      if (team_.ballot(spread.active) == 0) {
        flush();
        if (!worker_.idle_for(patience, blocker)) return false;
        continue;
      }
      team_.acquire();
      mover_.fan_out(spread);
      if (team_.ballot(spread.active && signals) != 0) {
        const bool published = team_.ballot(spread.active && signals && own) != 0;
        defer(spread.active && signals ? flag : nullptr, spot.lap);
        // A place is wanted back only a lap later, so that signal can wait for a fence that others need.
        if (published || deferred_ + batch_ > Team::kLanes) flush(published);
      }
      if (spread.active) {
        worker_.count_link(job.source, call_.fields[0].bytes + call_.fields[1].bytes + (signals ? 16 : 8));
      }
      pending = pending && !spread.active;
      patience = {};
    }
    return true;
  }

  /// Must precede any wait, which may depend on the signals that `move` has held back.
  FERRY_WORK void flush(bool published = false) {
    if (deferred_ == 0) return;
    mover_.settle(published);
    team_.release();
    if (flag_ != nullptr) team_.signal(flag_, stamp(worker_.epoch, lap_));
    flag_ = nullptr;
    deferred_ = 0;
  }

  FERRY_WORK void zero_gaps() { pad_rows(worker_, call_, route_.extents, route_.totals->used_rows); }

 private:
  /// Hands the flags of the batch's lanes to the next free lanes.
  FERRY_WORK void defer(uint64_t* flag, int32_t lap) {
    const int32_t from = greater(team_.lane() - deferred_, 0);
    flag = team_.shuffle(flag, from);
    lap = team_.shuffle(lap, from);
    if (team_.lane() >= deferred_) {
      flag_ = flag;
      lap_ = lap;
    }
    deferred_ += batch_;
  }

  FERRY_WORK std::byte* record(const Job& job) const {
    return worker_.slot(job.source).data + ring_.record_offset(ring_.spot(job.token), 0);
  }

  /// The rank that is not yet done with the token that had this one's place on the lap before.
  FERRY_WORK int32_t holder_of_place(int32_t token, Ring::Spot spot) {
    if (spot.lap == 0) return kNobody;
    const uint64_t* flags = worker_.slot(me_).flags;
    const uint64_t previous = stamp(worker_.epoch, spot.lap - 1);
    const Choice* choices = route_.choices_of(token - ring_.places);
    const int32_t chosen = route_.chosen[token - ring_.places];
    // All flags first, so that their loads overlap.
    const bool staged = team_.observe(flags + ring_.owner_flag(spot)) == previous;
    uint64_t missing[2] = {};
    static_assert(kMaxNodeRanks == 128);
    FERRY_UNROLL
    for (int32_t seat = 0; seat < ring_.seats; ++seat) {
      const uint64_t bit = uint64_t{team_.observe(flags + ring_.seat_flag(spot, seat)) != previous}
                           << (seat & 63);
      seat < 64 ? missing[0] |= bit : missing[1] |= bit;
    }
    if (!staged) return me_;
    FERRY_ROLLED
    for (int32_t i = 0; i < chosen; ++i) {
      const int32_t rank = route_.shape.rank_of(choices[i].expert);
      const int32_t seat = route_.shape.seat(rank, i);
      if (((seat < 64 ? missing[0] : missing[1]) >> (seat & 63) & 1) != 0 && rank != me_ &&
          placements_.leads(choices, i) && placements_.takes(choices, i, chosen)) {
        return rank;
      }
    }
    return kNobody;
  }

  Worker<Team>& worker_;
  Team& team_;
  Mover& mover_;
  const DispatchCall& call_;
  const RouteView& route_;
  const Ring& ring_;
  Placements<Team> placements_;
  const int32_t me_;
  const int32_t batch_;
  const int32_t lead_;
  int32_t deferred_ = 0;  ///< Lanes that may hold a signal.
  uint64_t* flag_ = nullptr;
  int32_t lap_ = 0;
};

}  // namespace ferry
