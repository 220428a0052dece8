// Which side of a network partition carries on. The ranks here are bare `Membership` or `FailureDetector`
// objects, whose messages stay on their own side.
#include <deque>
#include <thread>

#include "common/abort_word.hpp"
#include "fault/failure_detector.hpp"
#include "fault/membership.hpp"
#include "support/faults.hpp"

namespace ferry::test {
namespace {

/// Each side excludes all other ranks. Returns the ranks that carry on. The `ended` ranks are on no side, and
/// only the first side's lowest rank knows that they have ended. A firewall refuses every connection between
/// the sides.
std::vector<int> survivors_of(int ranks, const std::vector<RankSet>& sides, const RankSet& ended = {}) {
  using namespace std::chrono_literals;
  struct Message {
    int from;
    RankSet to;
    ControlMessage body;
  };
  std::deque<Message> queue;
  uint64_t serial = 0;
  const auto side_of = [&](int rank) {
    return *std::ranges::find_if(sides, [&](const RankSet& side) { return side[rank]; });
  };
  const RankSet everyone = ~RankSet() >> (kMaxRanks - ranks);
  std::deque<Membership> members;
  for (int rank = 0; rank < ranks; ++rank) {
    members.emplace_back(rank, ranks, 6s, false, [&, rank](const RankSet& to, ControlMessage body) {
      body.serial = ++serial;
      queue.push_back({rank, (to & side_of(rank)).reset(rank), std::move(body)});
      return serial;
    });
    if (ended[rank]) continue;
    members[rank].start_rendezvous({everyone & ~side_of(rank)});
    for (const int other : ranks_in(everyone & ~side_of(rank))) members[rank].on_refusal(other);
    for (const int gone : ranks_in(rank == ranks_in(sides[0]).front() ? ended : RankSet())) {
      members[rank].on_ended(gone);
    }
  }

  RankSet survivors;
  RankSet open = everyone & ~ended;
  for (int poll = 0; poll < 10'000 && open.any(); ++poll, std::this_thread::sleep_for(2ms)) {
    for (; !queue.empty(); queue.pop_front()) {
      const Message& message = queue.front();
      for (const int to : ranks_in(message.body.kind != ControlMessage::kPing ? message.to : RankSet())) {
        if (message.body.kind != ControlMessage::kEnded) {
          members[to].on_message(message.from, message.body, {});
          continue;
        }
        for (const int rank : ranks_in(message.body.ranks)) members[to].on_ended(rank);
      }
    }
    for (const int rank : ranks_in(open)) {
      try {
        survivors[rank] = members[rank].poll_rendezvous().has_value();
        open[rank] = !survivors[rank];
      } catch (const MinorityError& error) {
        EXPECT_EQ(error.ranks(), ranks_in(side_of(rank)));
        open.reset(rank);
      }
    }
  }
  EXPECT_TRUE(open.none());
  return ranks_in(survivors);
}

TEST(NetworkPartition, TheLargerSideCarriesOn) {
  EXPECT_THAT(survivors_of(5, {0b00011, 0b11100}), testing::ElementsAre(2, 3, 4));
}

TEST(NetworkPartition, InATieThatOfTheLowestRankDoes) {
  EXPECT_THAT(survivors_of(4, {0b0110, 0b1001}), testing::ElementsAre(0, 3));
}

TEST(NetworkPartition, NoneOfThreeEqualSidesDoes) {
  EXPECT_THAT(survivors_of(3, {0b001, 0b010, 0b100}), testing::IsEmpty());
}

TEST(NetworkPartition, RanksThatAreKnownToHaveEndedDoNotCount) {
  EXPECT_THAT(survivors_of(6, {0b110000, 0b001000}, 0b000111), testing::ElementsAre(4, 5));
}

TEST(NetworkPartition, ALateMessageOfTheSmallerSideExcludesNobody) {
  using namespace std::chrono_literals;
  uint64_t serial = 0;
  Membership survivor(0, 2, 6s, false,
                      [&](const RankSet& /*to*/, const ControlMessage& /*body*/) { return ++serial; });
  survivor.start_rendezvous({RankSet(0b10)});
  ASSERT_TRUE(survivor.poll_rendezvous().has_value());

  ControlMessage late{{.kind = ControlMessage::kJoin, .number = 6'000'000'000, .ranks = 0b01}};
  late.serial = 1;
  survivor.on_message(1, late, {});
  survivor.start_rendezvous({RankSet()});
  EXPECT_FALSE(survivor.poll_rendezvous().has_value());
}

/// One of two ranks, in a call that may skip the other, has waited past its timeout. Its query is refused.
bool skips_its_peer(int rank, bool peer_has_ended) {
  const auto report = std::make_unique<Report>();
  report->running_ticks = report->waiting_epoch = 1;
  report->waiting = report->overdue = Report::stamp(report->running_ticks, 0);
  FailureDetector detector(
      rank, 2, std::chrono::seconds(300), *report,
      [](const RankSet& /*to*/, const ControlMessage& /*message*/) -> uint64_t { return 0; },
      [] { return Progress{}; }, [](uint64_t /*epoch*/) { return ""; });
  detector.on_refusal(1 - rank);
  if (peer_has_ended) detector.on_ended(1 - rank);
  detector.tick();
  const bool skips = silent_ranks(*report, 2)[1 - rank];
  EXPECT_EQ(report->abort_word == 0, skips);
  return skips;
}

TEST(NetworkPartition, InAGraphOnlyOneSideSkipsTheOther) {
  EXPECT_TRUE(skips_its_peer(0, false));
  EXPECT_FALSE(skips_its_peer(1, false));
  EXPECT_TRUE(skips_its_peer(1, true));
}

}  // namespace
}  // namespace ferry::test
