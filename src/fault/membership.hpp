// How the ranks that remain find each other, with no leader and no process group.
//
// Each says hello to all, with the ranks that it wants excluded, and adds those that any other member wants.
// Once all members' latest hellos agree, their serials name the meeting. A first all-gather under that name
// confirms that all saw the same hellos, and set-up then runs its steps through further ones.
//
// After a cut link each side wants the other excluded. So the members must outnumber the ranks that they
// exclude and that might carry on without them: those that have neither ended nor yielded. A rank yields when
// it leaves, or when a hello excludes it and it has nothing against the sender.
//
// Not thread-safe: see `FaultManager`.
#pragma once

#include <chrono>

#include "bootstrap/running_clock.hpp"
#include "fault/control_messages.hpp"
#include "ferry/error.hpp"

namespace ferry {

/// These ranks, this one among them, are the smaller side of a cut link.
class MinorityError : public PeerError {
 public:
  using PeerError::PeerError;
};

class Membership {
 public:
  using Clock = RunningClock;

  struct Rendezvous {
    uint64_t id = 0;
    RankSet excluded;
    RankSet masked;  ///< By any member.
  };

  struct Request {
    std::optional<RankSet> excluded;  ///< With none, this rank returns, and learns from the others who is.
    RankSet masked{};                 ///< Excluded too, once all other members mask them.
    bool prompt = false;  ///< The others are not recovering, so they get a third of the time to come.
    Progress progress{};
  };

  /// `drops_missing`: whether a member that does not come is excluded too, and is no error.
  Membership(int rank, int ranks, Clock::duration wait_limit, bool drops_missing, SendMessage send);

  /// `blamed`: the ranks that this one holds to be at fault.
  void on_message(int sender, const ControlMessage& message, const RankSet& blamed);
  void on_refusal(int rank) { gone_.set(rank); }

  /// The hellos of members that are waiting for this rank to meet them.
  std::vector<std::pair<int, Progress>> waiting_members() const;

  void start_rendezvous(const Request& request);
  /// Polls for what `start_rendezvous` began. Throws `PeerError`, which names this rank if the others exclude
  /// it.
  std::optional<Rendezvous> poll_rendezvous();
  /// For a meeting that will not take place.
  void withdraw();
  /// Tells all that this rank is out.
  void leave();

  void contribute(const std::string& bytes);
  /// Polls for what `contribute` began. An excluded rank's entry is a copy of this rank's. A `PeerError`
  /// with no ranks means that a member has convened again.
  std::optional<std::vector<std::string>> poll_gathered();

 private:
  struct Join {
    ControlHeader head;
    Clock::time_point arrived;
  };

  RankSet members() const { return everyone_ & ~excluded_; }
  bool live(int rank) const;
  void send_join();
  void merge_exclusions();
  void consider_yielding(int sender, const ControlMessage& join, const RankSet& blamed);
  [[noreturn]] void throw_excluded(int by) const;
  RankSet masked_by_all() const;
  /// Whether the members, without the `others`, may carry on although those might.
  bool outnumbers(const RankSet& others) const;
  bool has_majority();
  RankSet missing_joins() const;
  RankSet missing_contributions() const;
  /// Of these, the ranks that it is no use to wait for.
  RankSet lost_among(const RankSet& missing) const {
    return Clock::now() > deadline_ ? missing : missing & gone_;
  }
  void ping(const RankSet& missing);
  [[noreturn]] void throw_missing(const RankSet& ranks) const;

  const int rank_;
  const RankSet everyone_;
  const Clock::duration wait_limit_;
  const bool drops_missing_;
  const SendMessage send_;

  std::vector<Join> joins_;         ///< The latest of each rank, this one too.
  std::vector<uint64_t> consumed_;  ///< The serial of each rank's last hello that led to a meeting.
  /// A member is at most one all-gather ahead of another.
  std::vector<std::array<ControlMessage, 2>> contributions_;
  RankSet gone_;

  uint64_t generation_ = 0;  ///< The name of the last meeting.
  RankSet last_members_;     ///< Of that meeting.
  RankSet yielded_to_;       ///< By this rank; with its own number if it left.

  bool joining_ = false;
  Request request_;
  uint64_t first_serial_ = 0;  ///< Of this rank's hellos for the present meeting.
  RankSet yielded_;
  std::optional<Clock::time_point> majority_deadline_;
  bool returning_ = false;
  RankSet excluded_;
  RankSet joined_;
  Clock::time_point deadline_;
  Clock::time_point next_ping_;
  uint64_t id_ = 0;
  uint64_t round_ = 0;
};

}  // namespace ferry
