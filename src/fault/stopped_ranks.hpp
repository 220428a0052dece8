// Which ranks have stopped making calls, and why. It spares their peers the wait for the timeout.
//
// A rank that stops tells all others how far it has come. That alone fails nothing, since a rank may close
// straight after its last call. But a peer that has begun a call which the stopped rank will not finish waits
// in vain, and `FailureDetector` ends that wait.
//
// The class is not thread-safe. `FaultManager` calls it under a lock.
#pragma once

#include <map>

#include "bootstrap/running_clock.hpp"
#include "fault/control_messages.hpp"

namespace ferry {

struct Stop {
  enum Reason : uint64_t {
    kNone,  ///< The rank makes calls again.
    /// It has raised an error that is its own, such as a bad id. It may take any time to make the call again.
    kOwnError,
    /// It has raised an error that every rank raises. A rank whose host is ahead of its GPU does so in a
    /// later call, and may be waiting for its GPU, and so for this rank, before it hears of the error.
    kSharedError,
    kExiting,  ///< Its process is about to end. Its queued calls may still run until then.
    // After these it makes no call until the ranks regroup.
    kCutShort,
    kLeft,
    kClosed,
    kExited,
  };

  Reason reason = kNone;
  std::string error{};  ///< The last one that the rank has raised, if it has begun no call since.
  /// Only for this rank, after a shared error: whether all its open calls were queued before it knew.
  bool calls_precede_error = false;

  bool is_final() const { return reason >= kCutShort; }
};

class StoppedRanks {
 public:
  /// `probe` returns this rank's progress.
  StoppedRanks(int rank, SendMessage send, std::function<Progress()> probe)
      : rank_(rank), send_(std::move(send)), probe_(std::move(probe)) {}

  /// See `FailureDetector::open`.
  void open(uint64_t generation, const RankSet& members);
  /// Tells the members that this rank has stopped, or goes on.
  void announce(Stop stop);
  /// Any earlier reason says more, and stays.
  void announce_exit();
  void on_message(int sender, const ControlMessage& message);
  /// A stop is final once the rank's process has ended.
  void on_refusal(int rank);

  /// Returns the ranks for which this one has been waiting in vain. `error_unraised` says that a shared error
  /// has happened, and that the program has not heard of it yet.
  RankSet tick(bool error_unraised);

  /// The ranks whose stop is final.
  RankSet final_stops() const;
  /// Why the first of these ranks that has stopped did so, or nothing if none has.
  std::string describe(const RankSet& ranks) const;

 private:
  using Clock = RunningClock;

  struct Notice {
    uint64_t serial = 0;
    Stop stop{};
    Progress progress{};
    std::optional<Clock::time_point> awaited_since{};
  };

  void send_own_notice(const Progress& progress);
  void update_own_notice(const Progress& progress);

  const int rank_;
  const SendMessage send_;
  const std::function<Progress()> probe_;

  uint64_t generation_ = 0;
  RankSet members_;
  Notice own_;
  int own_updates_ = 0;
  std::map<int, Notice> notices_;  ///< The latest of each other rank that has sent one.
  Clock::time_point next_probe_;
};

}  // namespace ferry
