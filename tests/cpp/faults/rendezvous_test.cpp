// The rendezvous in seeded orders of events. The ranks are bare `Membership` objects.
#include <deque>
#include <random>

#include "fault/membership.hpp"
#include "support/faults.hpp"

namespace ferry::test {
namespace {

/// Three members regroup as `Regrouper` does, with one all-gather after the rendezvous. Meanwhile a process
/// redeems rank 2's ticket for the empty place, which makes that rank send another join message.
bool all_regroup_beside_a_ticket(unsigned seed) {
  constexpr int kMembers = 3;
  const RankSet empty = RankSet().set(kMembers);
  std::mt19937 random(seed);
  std::vector<std::deque<ControlMessage>> links(size_t{kMembers} * kMembers);
  uint64_t serial = 0;
  std::deque<Membership> members;
  for (int rank = 0; rank < kMembers; ++rank) {
    const auto send = [&, rank](const RankSet& to, ControlMessage body) {
      body.serial = ++serial;
      for (const int other : ranks_in((to & ~empty).reset(rank))) {
        if (body.kind != ControlMessage::kPing) links[rank * kMembers + other].push_back(body);
      }
      return serial;
    };
    members.emplace_back(rank, kMembers + 1, std::chrono::hours(1), false, send, empty);
    members[rank].start_rendezvous({.excluded = empty, .invited = rank == 2 ? empty : RankSet()});
  }

  RankSet gathering;
  RankSet done;
  const auto poll = [&](int rank) {
    try {
      if (gathering[rank]) {
        done[rank] = members[rank].poll_gathered().has_value();
      } else if (members[rank].poll_rendezvous()) {
        members[rank].contribute("");
        gathering.set(rank);
      }
    } catch (const PeerError& error) {
      EXPECT_THAT(error.ranks(), testing::IsEmpty());
      gathering.reset(rank);
      members[rank].start_rendezvous({.excluded = empty});
    }
  };
  const auto redeemed_at = random() % 60;
  for (unsigned step = 0; step < 3000 && done.count() < kMembers; ++step) {
    if (step == redeemed_at) members[2].on_new_process(kMembers);
    const int from = static_cast<int>(random() % kMembers);
    const int to = static_cast<int>(random() % kMembers);
    std::deque<ControlMessage>& link = links[from * kMembers + to];
    if (from == to && !done[to]) poll(to);
    if (link.empty()) continue;
    members[to].on_message(from, link.front(), {});
    link.pop_front();
  }
  return done.count() == kMembers;
}

TEST(Rendezvous, EndsWhenAMemberJoinsAgainAtAnyMoment) {
  for (unsigned seed = 0; seed < 300; ++seed)
    ASSERT_TRUE(all_regroup_beside_a_ticket(seed)) << "seed " << seed;
}

}  // namespace
}  // namespace ferry::test
