// Excluding ranks, including them again, and releasing the windows.
#include <thread>

#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

class Exclusion : public BackendTest {
 protected:
  static unsigned seeds(unsigned usual) {
    return backend() == Backend::kWarps ? 1
                                        : (backend() == Backend::kOneLane || kSanitized ? usual / 2 : usual);
  }

  static void round_trip(const SmallCall& call, Exchange& exchange) {
    exchange.combine(call.combine(exchange.dispatch(call.dispatch())));
    exchange.synchronize();
  }

  static int status_of(const Rank& rank, const Exchange& exchange) {
    std::int32_t status = -1;
    rank.write(&status, exchange.status(), sizeof status);
    return status;
  }
};

/// With nodes of 2 or 3 ranks, these sets remove a relay, a whole node, and all other nodes.
TEST_P(Exclusion, AnyRanksCanLeaveAndReturn) {
  const Bounds bounds{.ranks = 5};
  for (const int window_tokens : {100, 2}) {
    run(bounds.ranks, [&](Rank& rank) {
      Exchange exchange = rank.connect(Scenario::config(bounds, window_tokens), window_tokens + 1);
      unsigned seed = 20000 + window_tokens * 100;
      for (const std::vector<int>& excluded : {std::vector{0}, {3, 4}, {1, 2, 3, 4}}) {
        exchange.exclude(excluded);
        EXPECT_EQ(exchange.excluded(), excluded);
        if (std::ranges::count(excluded, rank.index()) == 0) {
          run_scenarios(rank, exchange, bounds, excluded, seed += 10, seeds(6));
        } else {
          seed += 10;
          EXPECT_THAT([&] { exchange.dispatch({}); }, throws<PeerError>("this rank is excluded", "include"));
        }
        rank.barrier();
        exchange.include(excluded);
        EXPECT_THAT(exchange.excluded(), IsEmpty());
      }
      run_scenarios(rank, exchange, bounds, {}, seed + 10, seeds(2));
      rank.barrier();
    });
  }
}

TEST_P(Exclusion, SurvivorsCarryOnAndTheSlowRankReturns) {
  run(4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(1));
    const SmallCall call(rank);
    const Dispatched before = exchange.dispatch(call.dispatch());
    exchange.synchronize();
    EXPECT_EQ(status_of(rank, exchange), 0);
    rank.barrier();
    const auto combine = [&] {
      exchange.combine(call.combine(before));
      exchange.synchronize();
    };
    if (rank.index() != 3) {
      EXPECT_THAT(combine, blames(3));
      EXPECT_EQ(status_of(rank, exchange), 1);
      exchange.set_step(0);
      exchange.exclude({3});
      EXPECT_EQ(status_of(rank, exchange), 0);
      EXPECT_THAT(combine, throws<std::invalid_argument>("route is from before the last exclude"));
    }
    rank.barrier();

    // Rank 3 held one of each token's two experts. It wakes up while the others are at work.
    if (rank.index() == 3) {
      EXPECT_THAT(combine, blames(3));
    } else {
      round_trip(call, exchange);
      EXPECT_THAT(call.result(), testing::Each(1.0F));
    }
    rank.barrier();
    exchange.include({3});
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Exclusion, CanBeAutomatic) {
  run(4, [](Rank& rank) {
    Config config = SmallCall::config(1);
    config.auto_exclude = true;
    Exchange exchange = rank.connect(config);
    exchange.set_step(0);
    const SmallCall call(rank);
    if (rank.index() == 0) rank.barrier();
    EXPECT_THAT([&] { round_trip(call, exchange); }, blames(0));
    EXPECT_THAT(exchange.excluded(), ElementsAre(0));
    if (rank.index() != 0) {
      round_trip(call, exchange);
      EXPECT_THAT(call.result(), testing::Each(1.0F));
      rank.barrier();
    }
    rank.barrier();
  });
}

TEST_P(Exclusion, OfNobodyClearsAFailure) {
  run(3, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    DispatchArgs args = call.dispatch();
    if (rank.index() == 1) args.x.type = Type::kFloat16;
    EXPECT_THAT([&] { exchange.dispatch(args); },
                throws<Error>("made a different call", "call exclude with no ranks"));
    exchange.set_step(0);
    exchange.exclude({});
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Exclusion, WindowsCanBeReleasedAndTakenAgain) {
  run(3, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    const Dispatched got = exchange.dispatch(call.dispatch());
    const std::int64_t held = exchange.window_bytes();
    for (int cycle = 0; cycle < 3; ++cycle) {
      exchange.synchronize();
      rank.barrier();
      exchange.release();
      exchange.release();
      EXPECT_LE(exchange.window_bytes(), held - SmallCall::config().window_bytes);
      EXPECT_THAT([&] { exchange.combine(call.combine(got)); }, throws<Error>("released", "call resume"));
      exchange.resume();
      EXPECT_EQ(exchange.window_bytes(), held);
      const Pending<void> pending = exchange.send(call.combine(got));
      EXPECT_THAT([&] { exchange.release(); }, throws<std::invalid_argument>("sent and not received"));
      exchange.receive(pending, rank.stream());
      exchange.synchronize();
      EXPECT_THAT(call.result(), testing::Each(2.0F));
    }
    EXPECT_EQ(exchange.stats().expert_rows[0], rank.index() == 0 ? 3 * SmallCall::kTokens : 0);
    rank.barrier();
  });
}

TEST_P(Exclusion, StatisticsNameTheSlowRankAndTheHotExpert) {
  run(4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    DispatchArgs args = call.dispatch();
    args.x.count = 4;
    for (const bool low_latency : {false, true}) {
      exchange.synchronize();
      rank.barrier();
      if (rank.index() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(400));
      if (low_latency) args.capacity = 1;
      exchange.dispatch(args);
    }
    const Stats stats = exchange.stats();
    EXPECT_THAT(stats.expert_rows, ElementsAre(rank.index() == 0 ? 32 : 0, 0, rank.index() == 3 ? 32 : 0));
    // Among the ranks of another node, only its relay waits for the slow rank.
    const std::vector<int> nodes = exchange.nodes();
    if (rank.index() != 2 &&
        (nodes[2] == nodes[rank.index()] || std::ranges::count(nodes, nodes[rank.index()]) == 1)) {
      EXPECT_GT(stats.wait_ns[2], 400'000'000);
    }
    EXPECT_LT(stats.wait_ns[rank.index()], 400'000'000);
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Exclusion, testing::ValuesIn(fault_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
