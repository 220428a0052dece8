// The pace of a call across nodes: a sliding barrier of all of a node's workers.
//
// Every worker passes through every round. Closing one never waits, and the last to close it speaks for the
// rank. Opening one waits only for the round a lag back, so the workers rarely stand still. What was written
// in a round can thus be read a lag later, anywhere on the node, with no flag of its own.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

template <class Team>
class Rounds {
 public:
  FERRY_WORK explicit Rounds(Worker<Team>& worker) : worker_(worker), team_(worker.team) {}

  FERRY_WORK bool open(int32_t round, int32_t lag = kRoundLag) {
    // The workers take turns at the first duty of a round.
    first_duty_ = (team_.worker() + round) % team_.workers();
    if (round < lag) return true;
    const uint64_t* closed = worker_.control(worker_.node.rank).closed[worker_.slot_index()];
    const uint64_t needed = stamp(worker_.epoch, round - lag);
    return worker_.await_ranks(
        [&](int32_t rank) { return has_reached(team_.observe(closed + rank), needed); });
  }

  /// Of a round's duties, this worker has this one and every `workers()`th after it.
  FERRY_WORK int32_t first_duty() const { return first_duty_; }

  /// The worker's mover must have settled. The last worker sees all that the others did, and runs `speak`.
  template <class Speak>
  FERRY_WORK void close(int32_t round, Speak speak) {
    if (!arrives_last(team_, worker_.state.closers + round % kRoundLag, team_.workers())) return;
    speak();
    const int32_t me = worker_.node.rank;
    worker_.signal_all([&](int32_t rank) { return worker_.control(rank).closed[worker_.slot_index()] + me; },
                       stamp(worker_.epoch, round));
    team_.wake_peers();
  }

 private:
  Worker<Team>& worker_;
  Team& team_;
  int32_t first_duty_ = 0;
};

/// A worker's share of the jobs, a batch at a time, held over from round to round.
template <class Team>
class JobCursor {
 public:
  FERRY_WORK JobCursor(Worker<Team>& worker, int64_t count, int32_t batch)
      : worker_(worker), team_(worker.team), count_(count), batch_(batch) {}

  /// Calls `run(job, due)` in all lanes, until this worker has no job left with a token before `horizon`.
  template <class JobAt, class Run>
  FERRY_WORK bool advance(int32_t horizon, JobAt job_at, Run run) {
    for (;;) {
      if (team_.ballot(pending_) == 0 && !drained_) {
        const int64_t first = worker_.take_tickets(batch_);
        drained_ = first + batch_ >= count_;
        pending_ = team_.lane() < batch_ && first + team_.lane() < count_;
        if (pending_) job_ = job_at(first + team_.lane());
      }
      const bool due = pending_ && job_.token < horizon;
      if (team_.ballot(due) == 0) return true;
      if (!run(job_, due)) return false;
      pending_ = pending_ && !due;
    }
  }

 private:
  Worker<Team>& worker_;
  Team& team_;
  const int64_t count_;
  const int32_t batch_;
  Job job_{};
  bool pending_ = false;
  bool drained_ = false;
};

}  // namespace ferry
