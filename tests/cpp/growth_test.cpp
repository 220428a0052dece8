// An exchange that opens larger windows for rows that do not fit its first.
#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using Growth = BackendTest;

/// The small call's routing, with two tokens whose rows are far too wide for its window.
struct WideCall {
  static constexpr std::int64_t kTokens = 2;
  static constexpr std::int64_t kHidden = 40'000;

  static Config config() {
    Config config = SmallCall::config();
    config.grow = true;
    return config;
  }

  DispatchArgs dispatch() const {
    DispatchArgs args = small.dispatch();
    args.x = {x.get(), kTokens, kHidden, Type::kFloat32};
    return args;
  }

  void expect_round_trip(Exchange& exchange) const {
    const Dispatched got = exchange.dispatch(dispatch());
    const Buffer out = small.rank.allocate(kTokens * kHidden * 4);
    exchange.combine({.y = {got.x.get(), got.rows, kHidden, Type::kFloat32},
                      .route = got.route,
                      .out = out.get(),
                      .stream = small.rank.stream()});
    exchange.synchronize();
    EXPECT_TRUE(small.rank.download<float>(out, kTokens * kHidden) ==
                std::vector<float>(kTokens * kHidden, 6));
  }

  const SmallCall& small;
  Buffer x = small.rank.upload(std::vector<float>(kTokens * kHidden, 3));
};

TEST_P(Growth, KeepsRoutesAndPendingCalls) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(WideCall::config());
    const SmallCall small(rank);
    const WideCall wide{small};
    const Dispatched before = exchange.dispatch(small.dispatch());
    const Pending<void> pending = exchange.send(small.combine(before));
    const std::int64_t first_bytes = exchange.window_bytes();
    const std::int32_t* status = exchange.status();

    wide.expect_round_trip(exchange);
    const std::int64_t grown_bytes = exchange.window_bytes();
    EXPECT_GT(grown_bytes, 2 * first_bytes);
    exchange.receive(pending, rank.stream());
    exchange.combine(small.combine(before));
    exchange.synchronize();
    EXPECT_THAT(small.result(), testing::Each(2.0F));
    wide.expect_round_trip(exchange);

    EXPECT_EQ(exchange.window_bytes(), grown_bytes);
    EXPECT_EQ(exchange.status(), status);
    EXPECT_EQ(exchange.call_count(), 7U);
    rank.barrier();
  });
}

TEST(GrownWindows, OnlyTheSilentRankIsBlamed) {
  for (const bool two_failures : {false, true}) {
    run_ranks({}, 4, [&](Rank& rank) {
      Config config = WideCall::config();
      config.timeout_seconds = 1;
      Exchange exchange = rank.connect(config);
      const SmallCall small(rank);
      const WideCall wide{small};
      for (int round = 0; round < 3; ++round) small.expect_round_trip(exchange);
      wide.expect_round_trip(exchange);
      rank.barrier();
      // Rank 2 is silent. The others begin a call on the first windows, and rank 1 another on the larger
      // ones.
      if (rank.index() != 2) {
        Pending<Dispatched> pending = exchange.send(small.dispatch());
        if (rank.index() == 1) pending = exchange.send(wide.dispatch());
        if (rank.index() == 0 || (rank.index() == 1 && two_failures)) {
          EXPECT_THAT([&] { exchange.receive(pending); }, blames(2));
        }
      }
      rank.barrier();
    });
  }
}

INSTANTIATE_TEST_SUITE_P(, Growth, testing::ValuesIn(all_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
