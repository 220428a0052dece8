// A rank's dealings with the others outside its calls: naming the ranks at fault, and meeting to carry on. It
// runs an `FailureDetector` and an `Membership` over a `ControlSocket`, whose thread answers whatever the
// caller's does.
#pragma once

#include <condition_variable>

#include "common/settings.hpp"
#include "fault/control_socket.hpp"
#include "fault/failure_detector.hpp"
#include "fault/membership.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

class FaultManager {
 public:
  /// They read the window, in the control socket's thread.
  struct Probes {
    std::function<Progress()> progress;
    std::function<std::string(uint64_t epoch)> describe_call;
  };

  /// Collective. `interface` is the transport's, if it uses an IP one.
  FaultManager(const Group& group, const Config& config, const Settings& settings,
               const std::string& interface, Report& report);

  /// Why ranks cannot reach each other here, if they cannot. Equal on all ranks.
  const std::string& unavailable_reason() const { return unavailable_reason_; }

  /// Once this rank's warps have reported a failure. It may take a few seconds.
  FailureDetector::Diagnosis diagnosis();
  /// Whether a member that has failed is waiting for this rank to meet it.
  bool awaited();
  /// Tells all that this rank is out.
  void leave();

  /// See `Membership::start_rendezvous`. `on_wait` runs every so often, and may throw.
  Membership::Rendezvous join_rendezvous(Membership::Request request, const std::function<void()>& on_wait);
  /// Of the last meeting, with the original numbers.
  Group group(const std::function<void()>& on_wait);

  /// For new windows: clears the report, and tells the ranks that are newly excluded.
  void open(const Membership::Rendezvous& rendezvous);
  /// With none while there is no window.
  void watch(std::optional<Probes> probes);

 private:
  uint64_t send(const RankSet& to, ControlMessage message);
  void on_message(int sender, const std::string& text);
  void tick();
  void abort_unanswerable_calls();
  void check_reachable(const Group& group, double timeout_seconds);
  template <class Poll>
  auto await(std::unique_lock<std::mutex>& lock, const std::function<void()>& on_wait, Poll poll);

  const int rank_;
  const int ranks_;
  const bool auto_exclude_;
  Report& report_;
  std::string unavailable_reason_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t serial_ = 0;
  bool pinged_ = false;
  bool regrouping_ = false;
  std::optional<Probes> probes_;
  FailureDetector failure_detector_;
  Membership membership_;
  std::optional<ControlSocket> control_socket_;  ///< Its thread uses all of the above.
};

}  // namespace ferry
