// How the ranks that remain find each other, with no leader and no process group.
//
// Each says hello to all, with the ranks that it wants absent, and adds those that any other member wants.
// Once all members' latest hellos agree, their serials name the meeting. A first all-gather under that name
// confirms that all saw the same hellos, and set-up then runs its steps through further ones.
//
// Not thread-safe: see `Council`.
#pragma once

#include <chrono>

#include "exchange/letters.hpp"

namespace ferry {

class Assembly {
 public:
  using Clock = std::chrono::steady_clock;

  struct Meeting {
    uint64_t name = 0;
    RankSet absent;
  };

  /// `drops_missing`: whether a member that does not come is excluded too, and is no error.
  Assembly(int rank, int ranks, Clock::duration patience, bool drops_missing, SendLetter send);

  void on_letter(int sender, const Letter& letter);
  void on_refusal(int rank) { gone_.set(rank); }

  /// With no `absent`, this rank returns, and learns from the others who is.
  void convene(const std::optional<RankSet>& absent);
  /// Polls for what `convene` began. Throws `PeerError`, which names this rank if the others exclude it.
  std::optional<Meeting> poll_meeting();
  /// For a meeting that will not take place.
  void withdraw();

  void contribute(const std::string& bytes);
  /// Polls for what `contribute` began. An absent rank's entry is a copy of this rank's. A `PeerError`
  /// with no ranks means that a member has convened again.
  std::optional<std::vector<std::string>> poll_gathered();

 private:
  struct Hello {
    LetterHead head;
    Clock::time_point arrived;
  };

  RankSet members() const { return everyone_ & ~absent_; }
  bool live(int rank) const;
  void say_hello();
  void hear_wishes();
  RankSet missing_hellos() const;
  RankSet missing_steps() const;
  /// Of these, the ranks that it is no use to wait for.
  RankSet hopeless(const RankSet& missing) const {
    return Clock::now() > deadline_ ? missing : missing & gone_;
  }
  void probe(const RankSet& missing);
  [[noreturn]] void give_up_on(const RankSet& ranks) const;

  const int rank_;
  const RankSet everyone_;
  const Clock::duration patience_;
  const bool drops_missing_;
  const SendLetter send_;

  std::vector<Hello> hellos_;    ///< The latest of each rank, this one too.
  std::vector<uint64_t> spent_;  ///< The serial of each rank's last hello that led to a meeting.
  /// A member is at most one all-gather ahead of another.
  std::vector<std::array<Letter, 2>> steps_;
  RankSet gone_;

  bool returning_ = false;
  RankSet absent_;
  RankSet came_;
  Clock::time_point deadline_;
  Clock::time_point next_probe_;
  uint64_t name_ = 0;
  uint64_t step_ = 0;
};

}  // namespace ferry
