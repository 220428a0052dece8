// How the surviving ranks agree on who is in the group, with no leader and no process group. This is the
// rendezvous behind `exclude`, `include` and `resume`.
//
// Each rank sends all ranks a join message with the ranks that it wants excluded, and adds those that any
// other member wants excluded. Once the latest join messages of all members agree, a hash of their serial
// numbers is the id of the rendezvous. A first all-gather under that id confirms that all members saw the
// same messages. Set-up then runs its steps through further all-gathers.
//
// After a network partition each side wants the other excluded. So the members must outnumber the excluded
// ranks that might carry on without them, which are those that have neither ended nor yielded. A rank yields
// when it leaves, or when a join message excludes it and it does not blame the sender. A refused connection
// does not show that a rank has ended: see `Lifelines`. Members that have proof of it tell the others.
//
// A rank that is coming back, or a new process, has no part in that count until its set-up is about to end.
// If it does not come, the members drop it from the rendezvous, and all carry on without it.
//
// The class is not thread-safe. `FaultManager` calls it under a lock.
#pragma once

#include "bootstrap/running_clock.hpp"
#include "fault/control_messages.hpp"
#include "ferry/error.hpp"

namespace ferry {

/// The ranks in this error, this one among them, are the smaller side of a network partition.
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
    RankSet masked;      ///< The ranks that any member masks.
    RankSet arriving{};  ///< The members that were out before it.
  };

  struct Request {
    /// Unset if this rank is returning, and learns the set from the others.
    std::optional<RankSet> excluded;
    RankSet masked{};     ///< These are excluded too, once all other members mask them.
    bool prompt = false;  ///< Set if the others are not recovering, so they get a third of the time to join.
    Progress progress{};
    RankSet invited{};                      ///< The places for which this rank has a ticket out.
    std::optional<Clock::duration> wait{};  ///< In place of the usual limit.
  };

  /// With `drops_missing`, a member that does not join is excluded too, instead of causing an error. The
  /// `absent` ranks start out excluded. A new process passes all.
  Membership(int rank, int ranks, Clock::duration wait_limit, bool drops_missing, SendMessage send,
             const RankSet& absent = {});

  /// `blamed` holds the ranks that this one considers to be at fault.
  void on_message(int sender, const ControlMessage& message, const RankSet& blamed);
  // See `ControlNetwork::Hooks` for the next six.
  void on_refusal(int rank);
  void on_ended(int rank) { ended_.set(rank); }
  bool may_replace(int rank) const;
  void on_new_process(int rank);
  void on_contact(int rank);
  void on_replaced() { replaced_ = true; }

  /// The members that are waiting for this rank to join them, with the progress that they reported.
  std::vector<std::pair<int, Progress>> waiting_members() const;
  /// Whether this rank has left, or has agreed that the others go on without it.
  bool has_yielded() const { return yielded_to_.any(); }

  /// The ranks that are out, and wait to be included. It also checks, in the background, that they live.
  RankSet waiting_to_return();
  /// The ranks that the present rendezvous is to bring back.
  RankSet expected() const { return members() & ~voters_; }

  void start_rendezvous(const Request& request);
  /// Polls for the result of `start_rendezvous`. Throws a `PeerError`, which names this rank if the others
  /// exclude it.
  std::optional<Rendezvous> poll_rendezvous();
  /// From now on the ranks that arrived in the last rendezvous count like the others.
  void settle() { voters_ = last_members_; }
  /// Withdraws from a rendezvous that will not take place.
  void withdraw();
  /// Tells all ranks that this one has left.
  void leave();

  void contribute(const std::string& bytes);
  /// Polls for the all-gather that `contribute` began. An excluded rank's entry is a copy of this rank's. A
  /// `PeerError` with no ranks means that a member has started another rendezvous.
  std::optional<std::vector<std::string>> poll_gathered();

 private:
  struct Join {
    ControlHeader head;
    Clock::time_point arrived;
  };

  RankSet members() const { return everyone_ & ~excluded_; }
  bool live(int rank) const;
  ControlMessage join_message() const;
  void send_join();
  void merge_exclusions();
  bool join_was_consumed() const;
  void consider_yielding(int sender, const ControlMessage& join, const RankSet& blamed);
  [[noreturn]] void throw_excluded(int by) const;
  RankSet masked_by_all() const;
  /// Whether the members, without the `others`, may carry on even if the `others` might too.
  bool outnumbers(const RankSet& others) const;
  bool has_majority();
  void report_ended_ranks();
  RankSet missing_joins() const;
  RankSet missing_contributions() const;
  /// The ranks whose death would explain why these are missing.
  RankSet watched_for(const RankSet& missing) const;
  /// The ranks among `missing` that are not worth waiting for any longer.
  RankSet lost_among(const RankSet& missing) const {
    return Clock::now() > deadline_ ? missing : missing & gone_;
  }
  /// The same for ranks that this one, a member, expects back.
  RankSet lost_arrivals(const RankSet& missing) const;
  /// Ends the attempt of a rank that has joined and then stalled, so that no later `include` waits for it
  /// too.
  void drop(int rank, uint64_t serial);
  void give_up_if_lost(const RankSet& missing) const;
  void ping(const RankSet& missing);
  [[noreturn]] void throw_missing(const RankSet& ranks) const;

  const int rank_;
  const RankSet everyone_;
  const Clock::duration wait_limit_;
  const bool drops_missing_;
  const SendMessage send_;

  std::vector<Join> joins_;         ///< The latest join message of each rank, including this one.
  std::vector<uint64_t> consumed_;  ///< The serial of each rank's last join message that led to a rendezvous.
  /// Two entries for each rank are enough, because a member is at most one all-gather ahead of another.
  std::vector<std::array<ControlMessage, 2>> contributions_;
  RankSet gone_;   ///< The ranks that have refused a message in this rendezvous, and are not waited for.
  RankSet ended_;  ///< The ranks whose process is known to have ended.

  uint64_t generation_ = 0;  ///< The id of the last rendezvous.
  RankSet last_members_;     ///< The members of that rendezvous.
  RankSet voters_;           ///< Those of them that count towards a majority.
  bool replaced_ = false;    ///< Whether another process has taken this rank's place.
  RankSet yielded_to_;       ///< The ranks that this one has yielded to, and itself if it has left.

  bool joining_ = false;
  Request request_;
  uint64_t first_serial_ = 0;  ///< The serial of this rank's first join message for the current rendezvous.
  RankSet yielded_;
  RankSet reported_;  ///< The ended ranks of which this one has told the members since its last join message.
  std::optional<Clock::time_point> majority_deadline_;
  bool returning_ = false;
  bool dropped_ = false;
  RankSet excluded_;
  RankSet joined_;
  Clock::time_point deadline_;
  Clock::time_point next_ping_;
  uint64_t id_ = 0;
  std::vector<uint64_t> confirmed_;  ///< The ids that this rank has confirmed since its last join message.
  uint64_t round_ = 0;
};

}  // namespace ferry
