// The rendezvous in seeded orders of events. The ranks are bare `Membership` objects, whose limit is so long
// that any order which needs it fails.
#include <deque>
#include <random>

#include "fault/membership.hpp"
#include "support/faults.hpp"

namespace ferry::test {
namespace {

/// What happens to rank 2 at some moment.
enum class Event {
  kTicketIsRedeemed,  ///< Its ticket for the empty place, which makes it send another join message.
  kStartsAgain,       ///< As after Ctrl-C.
  kDies,
};

/// Four ranks regroup as `Regrouper` does, with two all-gathers after the rendezvous. Messages overtake each
/// other.
class Regrouping {
 public:
  Regrouping(unsigned seed, bool last_returns) : random_(seed) {
    for (int rank = 0; rank < kRanks; ++rank) {
      members_.emplace_back(rank, kRanks + 1, std::chrono::hours(1), true,
                            std::bind_front(&Regrouping::send, this, rank),
                            RankSet(kEmpty).set(kRanks - 1, last_returns));
      if (rank < kRanks - 1 || !last_returns) excluded_[rank] = kEmpty;
      members_[rank].start_rendezvous(
          {.excluded = excluded_[rank], .invited = rank == 2 ? kEmpty : RankSet()});
    }
  }

  /// Returns whether all living ranks end with one rendezvous.
  bool run(Event event) {
    const auto moment = random_() % 150;
    for (unsigned step = 0; step < 4000 && (done_ | dead_).count() < kRanks; ++step) {
      // A rank that has finished would hear of a later failure in its next call.
      if (step == moment && gathers_[2] < kGathers) happen(event);
      const int rank = static_cast<int>(random_() % kRanks);
      if (random_() % 2 == 0 && !(done_ | dead_)[rank]) poll(rank);
      if (random_() % 8 == 0 && dead_[2]) {
        members_[rank].on_refusal(2);
        members_[rank].on_ended(2);
      }
      if (!messages_.empty()) deliver(random_() % messages_.size());
    }
    return std::ranges::all_of(ranks_in(first_ranks(kRanks) & ~dead_),
                               [&](int rank) { return done_[rank] && ids_[rank] == ids_[0]; });
  }

 private:
  static constexpr int kRanks = 4;
  static constexpr int kGathers = 2;
  static constexpr RankSet kEmpty{1U << kRanks};

  struct Message {
    int from;
    int to;
    ControlMessage body;
  };

  uint64_t send(int from, const RankSet& to, ControlMessage body) {
    body.serial = ++serial_;
    for (const int rank : ranks_in((to & ~kEmpty).reset(from))) {
      if (body.kind != ControlMessage::kPing) messages_.push_back({from, rank, body});
    }
    return serial_;
  }

  void deliver(size_t index) {
    std::swap(messages_[index], messages_.back());
    const Message message = std::move(messages_.back());
    messages_.pop_back();
    if (!(dead_[message.from] || dead_[message.to])) {
      members_[message.to].on_message(message.from, message.body, {});
    }
  }

  void happen(Event event) {
    if (event == Event::kTicketIsRedeemed) members_[2].on_new_process(kRanks);
    if (event == Event::kDies) dead_.set(2);
    if (event != Event::kStartsAgain) return;
    if (gathers_[2] == 0) members_[2].withdraw();
    start_again(2);
  }

  void start_again(int rank) {
    gathers_[rank] = 0;
    members_[rank].start_rendezvous({.excluded = excluded_[rank]});
  }

  void poll(int rank) {
    Membership& member = members_[rank];
    try {
      if (gathers_[rank] > 0) {
        if (!member.poll_gathered()) return;
      } else if (const std::optional<Membership::Rendezvous> met = member.poll_rendezvous()) {
        excluded_[rank] = met->excluded;
        ids_[rank] = met->id;
      } else {
        return;
      }
      done_[rank] = gathers_[rank]++ == kGathers;
      if (!done_[rank]) member.contribute("");
    } catch (const PeerError& error) {
      for (const int lost : error.ranks()) {
        EXPECT_TRUE(dead_[lost]) << error.what();
        excluded_[rank].value().set(lost);
      }
      start_again(rank);
    }
  }

  std::mt19937 random_;
  uint64_t serial_ = 0;
  std::vector<Message> messages_;
  std::deque<Membership> members_;
  std::array<std::optional<RankSet>, kRanks> excluded_;
  std::array<int, kRanks> gathers_{};  ///< How many each rank has begun.
  std::array<uint64_t, kRanks> ids_{};
  RankSet done_;
  RankSet dead_;
};

void run_seeds(Event event) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    EXPECT_TRUE(Regrouping(seed, seed % 2 == 1).run(event)) << "seed " << seed;
  }
}

TEST(Rendezvous, EndsWhenATicketIsRedeemedAtAnyMoment) { run_seeds(Event::kTicketIsRedeemed); }
TEST(Rendezvous, EndsWhenAMemberStartsAgainAtAnyMoment) { run_seeds(Event::kStartsAgain); }
TEST(Rendezvous, EndsWhenAMemberDiesAtAnyMoment) { run_seeds(Event::kDies); }

/// In these rare orders only the returning rank lacks the join message, or the confirmation, of the dead one.
TEST(Rendezvous, EndsWhenAMemberDiesBeforeItReachesAReturningRank) {
  for (const unsigned seed : {867, 6759}) EXPECT_TRUE(Regrouping(seed, true).run(Event::kDies)) << seed;
}

}  // namespace
}  // namespace ferry::test
