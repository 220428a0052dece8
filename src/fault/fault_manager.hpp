// The runtime's entry point for fault handling, which happens between calls. It names the failed ranks with a
// `FailureDetector`, and regroups the rest with a `Membership`. Both run over a `ControlNetwork`, whose
// thread keeps answering other ranks whatever the caller's thread is doing.
#pragma once

#include <condition_variable>

#include "common/settings.hpp"
#include "fault/control_network.hpp"
#include "fault/failure_detector.hpp"
#include "fault/membership.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

class FaultManager {
 public:
  /// Callbacks that read the window. They run in the control socket's thread.
  struct Probes {
    std::function<Progress()> progress;
    std::function<std::string(uint64_t epoch)> describe_call;
  };

  /// Collective. `interface` is the IP interface that the transport uses, if any.
  FaultManager(const Group& group, const Config& config, const Settings& settings,
               const std::string& interface, Report& report);
  /// For a new process. It uses the ticket up.
  FaultManager(const Ticket& ticket, const Config& config, const Settings& settings, Report& report);

  /// Why the ranks cannot reach each other's control sockets, or empty if they can. It is the same on all
  /// ranks.
  const std::string& unavailable_reason() const { return unavailable_reason_; }

  /// Call this after this rank's warps have reported a failure. It may take a few seconds.
  FailureDetector::Diagnosis diagnosis();
  /// Whether a member whose call failed is waiting for this rank to regroup.
  bool awaited();
  /// See `Membership::has_yielded`.
  bool has_yielded();
  /// See `FailureDetector::set_masked`.
  void set_masked(const RankSet& masked);
  /// See `FailureDetector::expect_skips`.
  void expect_skips();
  /// Tells the members that this rank has stopped making calls, or goes on. Neither does so without windows.
  void announce(Stop stop);
  void announce_exit();
  /// Tells all ranks that this one has left.
  void leave();

  /// See `ControlNetwork::sign`.
  void sign(Ticket& ticket);
  /// See `Membership` for these two.
  RankSet waiting_to_return();
  void settle();

  /// Blocks until the members agree: see `Membership`. `on_wait` runs periodically, and may throw.
  Membership::Rendezvous join_rendezvous(Membership::Request request, const std::function<void()>& on_wait);
  /// A group of the last rendezvous's members, in which ranks keep their original numbers.
  Group group(const std::function<void()>& on_wait);

  struct Absent {
    RankSet ranks;
    bool dead = false;  ///< Whether they have closed or died. Otherwise the timeout has passed.
    std::optional<std::string> other_call{};  ///< Or the one rank has made this call, which fits its windows.
  };
  /// Waits until all ranks want larger windows, so that none enters the application's group alone, where no
  /// timeout applies. Returns those that did not come. `call` describes this rank's call. If all came, they
  /// must pass a collective before they call this again. This rank's queued calls must have run.
  Absent meet_to_grow(const std::string& call, const std::function<void()>& on_wait);
  /// See `FailureDetector::report_mismatch`.
  void report_mismatch(const std::string& cause);

  /// Prepares for new windows. It clears the report, and notifies the ranks that are newly excluded.
  void open(const Membership::Rendezvous& rendezvous);
  /// Sets the probes. Pass none while there is no window.
  void watch(std::optional<Probes> probes);

 private:
  struct GrowthRequest {
    uint64_t serial = 0;
    RunningClock::time_point deadline{};
    std::string call{};  ///< Empty once the ranks have met.
  };

  /// `absent` is as in `Membership`.
  FaultManager(int rank, const RankSet& absent, const Config& config, const Settings& settings,
               Report& report);

  ControlNetwork::Hooks hooks();
  void start();
  uint64_t send(const RankSet& to, ControlMessage message);
  void on_message(const std::string& text);
  void tick();
  void forget_growth_requests();
  void answer_growth_query(int sender, const ControlMessage& query);
  void abort_unanswerable_calls();
  void check_reachable(const Group& group, double timeout_seconds);
  template <class Poll>
  auto await(std::unique_lock<std::mutex>& lock, const std::function<void()>& on_wait, Poll poll);

  const int rank_;
  const int ranks_;
  const bool auto_exclude_;
  const std::chrono::nanoseconds timeout_;
  Report& report_;
  std::string unavailable_reason_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool pinged_ = false;
  bool regrouping_ = false;
  std::optional<Probes> probes_;
  std::vector<GrowthRequest> growth_requests_;  ///< The latest of each other rank.
  uint64_t own_growth_request_ = 0;             ///< The serial of this rank's latest.
  std::optional<Absent> other_call_;            ///< A rank's answer to it.
  RankSet refused_;  ///< The ranks that refused a message since this one last asked to grow.
  FailureDetector failure_detector_;
  Membership membership_;
  ControlNetwork network_;  ///< It comes last, because its thread uses all of the above.
};

}  // namespace ferry
