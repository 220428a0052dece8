// Names the dead or stuck ranks after a call has failed.
//
// Warps know only which rank they waited for, and that rank may have been waiting itself. So the rank that
// reports a failure queries all the others for their progress. The query carries the abort word, which ends
// every other wait at once. A rank is not blamed if it was waiting too, or had finished its part of the
// earliest call that failed. The first diagnosis is sent to all ranks, so that they name the same ones.
//
// It also ends the waits for ranks that have said that they stopped: see `StoppedRanks`. Healthy ranks may
// then still be behind, so beside those only the ranks that do not answer are blamed.
//
// If two ranks made different calls, the reporter queries only the other one, for a description of its call.
//
// Calls that may skip ranks do not fail, but say that they are waiting, and go on. Their host makes the same
// query without the abort word, and marks the ranks at fault as silent. Each host passes on any that are new
// to it, so all come to the same set. See kernels/primitives/skipping.hpp.
//
// The class is not thread-safe. `FaultManager` calls it under a lock.
#pragma once

#include <chrono>
#include <map>

#include "bootstrap/running_clock.hpp"
#include "common/calls.hpp"
#include "fault/control_messages.hpp"
#include "fault/stopped_ranks.hpp"

namespace ferry {

class FailureDetector {
 public:
  using Clock = RunningClock;

  struct Diagnosis {
    RankSet ranks;
    std::string cause{};
    bool is_for_stop = false;  ///< Whether the call failed because a rank had stopped, as `cause` says.
  };

  /// `probe` returns this rank's progress, except `failed_epoch` and `paused`. `describe` returns the
  /// arguments of this rank's call with a given epoch: see `CallSignatures`.
  FailureDetector(int rank, int ranks, Clock::duration timeout, Report& report, SendMessage send,
                  std::function<Progress()> probe, std::function<std::string(uint64_t)> describe);

  /// Starts a new generation, and forgets any failure. A generation lasts from one set of windows to the
  /// next.
  void open(uint64_t generation, const RankSet& excluded);
  /// Tells ranks of the generation that is ending that they are excluded.
  void notify_excluded(const RankSet& ranks);

  /// A rank that all others mask is not waited for until the timeout.
  void set_masked(const RankSet& masked) { masked_ = masked; }

  /// From now on calls may skip ranks, so one that has stopped for good is skipped, and fails no call.
  void expect_skips() { expects_skips_ = true; }
  StoppedRanks& stopped_ranks() { return stopped_; }

  /// Fails the open calls of all ranks, because this rank's host has found that it makes another call.
  void report_mismatch(const std::string& cause) { fail_as_mismatch({RankSet().set(rank_), cause}); }

  void tick();
  void on_message(int sender, const ControlMessage& message);
  void on_refusal(int rank);
  void on_ended(int rank) { ended_.set(rank); }

  /// It is set soon after this rank's warps have reported a failure.
  const std::optional<Diagnosis>& diagnosis() const { return diagnosis_; }
  /// The ranks that the warps themselves suspect.
  RankSet suspects() const;

 private:
  /// The values are in ascending order of blame.
  enum class Blame { kNone, kUnfinished, kMissing };
  /// The epoch of the earliest call that failed on each set of windows, by the index of the set.
  using EarliestFailures = std::map<uint64_t, uint64_t>;

  Progress own_progress() const;
  uint64_t own_abort_word() const;
  bool timed_out() const { return failure_of(report_.error_word) == Failure::kTimeout; }
  /// Whether the failure is that of a call which a rank had said it would not finish.
  bool awaited_stopped_rank() const;
  void end_waits_for(const RankSet& stopped);
  void fail_as_mismatch(const Diagnosis& diagnosis);
  /// `waited` says that the ranks have had a whole timeout to catch up.
  Blame blame_of(int rank, const EarliestFailures& earliest, bool waited) const;
  /// Returns the ranks at fault, which may be none, once it has decided.
  std::optional<RankSet> query_ranks(Clock::time_point now);
  void forget_query();
  /// The value of one of the warps' stamps, if they are still repeating it.
  std::optional<uint32_t> recent(const uint64_t& stamp) const;
  void find_silent_ranks(Clock::time_point now);
  bool fail_if_outnumbered(const RankSet& blamed);
  RankSet masked_by_all(RankSet ranks) const;
  RankSet most_awaited() const;
  void add_silent(const RankSet& ranks);
  void on_wait_message(int sender, const ControlMessage& message);
  void compare_calls(Clock::time_point now);
  void send_diagnosis(uint64_t abort_word);
  void send_exclusion(const RankSet& ranks, uint64_t generation);

  const int rank_;
  const int ranks_;
  const Clock::duration timeout_;
  const Clock::duration grace_;  ///< How long to wait for a reply.
  Report& report_;
  const SendMessage send_;
  const std::function<Progress()> probe_;
  const std::function<std::string(uint64_t)> describe_;
  StoppedRanks stopped_{rank_, send_, probe_};
  bool expects_skips_ = false;

  uint64_t generation_ = 0;
  RankSet members_;
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  std::optional<Clock::time_point> last_pause_;  ///< When this process's last long pause ended.

  std::optional<Clock::time_point> query_start_;  ///< When this rank starts to query the others.
  Clock::time_point next_query_;
  RankSet awaited_;  ///< The ranks that were queried and have not replied yet.
  RankSet gone_;     ///< Those that have refused a message.
  RankSet ended_;    ///< Those whose process is known to have ended.
  std::vector<std::optional<Progress>> replies_;
  std::optional<std::string>
      difference_;  ///< How the other rank's call differs from this one's, once it has replied.
  std::optional<Diagnosis> diagnosis_;

  RankSet silent_;
  RankSet masked_;
  std::vector<RankSet> masks_;  ///< From each rank's reply.
  /// While no call has failed: the one whose wait the query is about, or 0.
  uint64_t waiting_epoch_ = 0;
  bool found_none_ = false;  ///< Whether a query after that wait's timeout has found all ranks waiting.
};

}  // namespace ferry
