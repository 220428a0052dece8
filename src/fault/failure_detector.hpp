// Finds the ranks at fault after a failure.
//
// Warps only know whom they waited for, and that rank may have been waiting itself. So the rank that
// reports a failure calls the roll. Its question carries the abort word, which ends every other wait at once.
// A rank is innocent if it was waiting, or had done its part of the earliest call that failed. The first
// diagnosis goes to all ranks, so that they name the same ones.
//
// After a mismatch the reporter asks only the rank that differed, for a description of its call.
//
// Not thread-safe: see `FaultManager`.
#pragma once

#include <chrono>

#include "bootstrap/running_clock.hpp"
#include "common/calls.hpp"
#include "fault/control_messages.hpp"

namespace ferry {

class FailureDetector {
 public:
  using Clock = RunningClock;

  struct Diagnosis {
    RankSet ranks;
    std::string cause{};
  };

  /// `probe` gives this rank's progress, but for `failed_epoch` and `paused`. `describe` gives its call of an
  /// epoch: see `CallSignatures`.
  FailureDetector(int rank, int ranks, Clock::duration timeout, Report& report, SendMessage send,
                  std::function<Progress()> probe, std::function<std::string(uint64_t)> describe);

  /// Forgets any failure. A generation lasts from one set of windows to the next.
  void open(uint64_t generation, const RankSet& excluded);
  /// Tells ranks of the generation that is ending that they are excluded.
  void notify_excluded(const RankSet& ranks);

  void tick();
  void on_message(int sender, const ControlMessage& message);
  void on_refusal(int rank) { gone_.set(rank); }

  /// There is one soon after this rank's warps have reported a failure.
  const std::optional<Diagnosis>& diagnosis() const { return diagnosis_; }
  /// What the warps themselves suspect.
  RankSet suspects() const;

 private:
  /// In ascending order of blame.
  enum class Blame { kNone, kUnfinished, kMissing };

  Progress own_progress() const;
  uint64_t own_abort_word() const;
  bool timed_out() const { return failure_of(report_.error_word) == Failure::kTimeout; }
  Blame blame_of(int rank, uint64_t epoch) const;
  void query_ranks(Clock::time_point now);
  void compare_calls(Clock::time_point now);
  void send_diagnosis();
  void send_exclusion(const RankSet& ranks, uint64_t generation);

  const int rank_;
  const int ranks_;
  const Clock::duration timeout_;
  const Clock::duration grace_;  ///< For an answer.
  Report& report_;
  const SendMessage send_;
  const std::function<Progress()> probe_;
  const std::function<std::string(uint64_t)> describe_;

  uint64_t generation_ = 0;
  RankSet members_;
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  std::optional<Clock::time_point> last_pause_;  ///< When it ended.

  std::optional<Clock::time_point> query_start_;  ///< When it starts.
  Clock::time_point next_query_;
  RankSet awaited_;  ///< Asked, with no answer since.
  RankSet gone_;
  std::vector<std::optional<Progress>> replies_;
  std::optional<std::string>
      difference_;  ///< Between this rank's call and the other's, once that has answered.
  std::optional<Diagnosis> diagnosis_;
};

}  // namespace ferry
