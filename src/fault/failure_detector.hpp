// Finds the ranks at fault after a failure.
//
// Workers only know whom they waited for, and that rank may have been waiting itself. So the rank that
// reports a failure calls the roll. Its question carries the alarm, which ends every other wait at once. A
// rank is innocent if it was waiting, or had done its part of the earliest call that failed. The first
// verdict goes to all ranks, so that they name the same ones.
//
// After a mismatch the reporter asks only the rank that differed, for a description of its call.
//
// Not thread-safe: see `Council`.
#pragma once

#include <chrono>

#include "common/calls.hpp"
#include "fault/control_messages.hpp"
#include "fault/running_clock.hpp"

namespace ferry {

class Inquest {
 public:
  using Clock = RunningClock;

  struct Verdict {
    RankSet ranks;
    std::string cause{};
  };

  /// `probe` gives this rank's progress, but for `failed_epoch` and `paused`. `describe` gives its call of an
  /// epoch: see `CallForms`.
  Inquest(int rank, int ranks, Clock::duration timeout, Report& report, SendLetter send,
          std::function<Progress()> probe, std::function<std::string(uint64_t)> describe);

  /// Forgets any failure. A generation lasts from one set of windows to the next.
  void open(uint64_t generation, const RankSet& absent);
  /// Tells ranks of the generation that is ending that they are excluded.
  void dismiss(const RankSet& ranks);

  void tick();
  void on_letter(int sender, const Letter& letter);
  void on_refusal(int rank) { gone_.set(rank); }

  /// There is one soon after this rank's workers have reported a failure.
  const std::optional<Verdict>& verdict() const { return verdict_; }
  /// What the workers themselves suspect.
  RankSet accused() const;

 private:
  /// In ascending order of blame.
  enum class Standing { kInnocent, kUnfinished, kMissing };

  Progress own_progress() const;
  uint64_t own_alarm() const;
  bool timed_out() const { return failure_of(report_.notice) == Failure::kSilent; }
  Standing standing_of(int rank, uint64_t epoch) const;
  void call_roll(Clock::time_point now);
  void compare_calls(Clock::time_point now);
  void send_verdict();
  void send_dismissal(const RankSet& ranks, uint64_t generation);

  const int rank_;
  const int ranks_;
  const Clock::duration timeout_;
  const Clock::duration grace_;  ///< For an answer.
  Report& report_;
  const SendLetter send_;
  const std::function<Progress()> probe_;
  const std::function<std::string(uint64_t)> describe_;

  uint64_t generation_ = 0;
  RankSet members_;
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  std::optional<Clock::time_point> last_pause_;  ///< When it ended.

  std::optional<Clock::time_point> roll_call_;  ///< When it starts.
  Clock::time_point next_ask_;
  RankSet awaited_;  ///< Asked, with no answer since.
  RankSet gone_;
  std::vector<std::optional<Progress>> answers_;
  std::optional<std::string>
      difference_;  ///< Between this rank's call and the other's, once that has answered.
  std::optional<Verdict> verdict_;
};

}  // namespace ferry
