// Which ranks are blamed for a failure, and how the rest regroup. This is the same on every device.
#include <latch>

#include "fault/control_messages.hpp"
#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAre;

/// CPU ranks in nodes of two.
constexpr Platform kPairs{Backend::kCpu, Net::kShuffled, 2};

TEST(Blame, FallsOnARankThatStopsWithinACall) {
  for (const int failed_rank : {0, 3}) {
    run_ranks(kPairs, 6, [&](Rank& rank) {
      Exchange exchange = rank.connect(SmallCall::config(1));
      const SmallCall call(rank);
      DispatchArgs args = call.dispatch();
      // The rank stops between its plan and its rows. Other nodes then wait for the healthy rank beside it.
      args.allocator = [&](Output what, std::int64_t, std::int64_t bytes) {
        if (what == Output::kX && rank.index() == failed_rank) rank.barrier();
        return rank.allocate(bytes);
      };
      const auto calls = [&] {
        exchange.dispatch(args);
        exchange.dispatch(args);
      };
      EXPECT_THAT(calls, blames(failed_rank));
      if (rank.index() != failed_rank) rank.barrier();
    });
  }
}

TEST(Blame, SparesARankBetweenItsHalves) {
  run_ranks({}, 3, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(0.5));
    const SmallCall call(rank);
    if (rank.index() != 2) {
      const Pending<Dispatched> pending = exchange.send(call.dispatch());
      if (rank.index() == 0) {
        EXPECT_THAT([&] { exchange.receive(pending); }, blames(2));
      }
    }
    rank.barrier();
  });
}

TEST(Blame, FallsOnARankThatClosedEarly) {
  run_ranks(kPairs, 4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(0.5));
    const SmallCall call(rank);
    call.expect_round_trip(exchange);
    if (rank.index() == 1) return;
    EXPECT_THAT([&] { exchange.dispatch(call.dispatch()); }, blames(1));
    exchange.set_step(0);
    exchange.exclude({1});
    call.expect_round_trip(exchange);
  });
}

TEST(Blame, AnInterruptionEndsTheWaitOnAllRanks) {
  run_ranks(kPairs, 4, [](Rank& rank) {
    Config config = SmallCall::config(100);
    bool pressed = rank.index() == 0;
    config.on_wait = [&] {
      if (std::exchange(pressed, false)) throw std::domain_error("Ctrl-C");
    };
    Exchange exchange = rank.connect(config);
    const SmallCall call(rank);
    if (rank.index() == 0) {
      EXPECT_THROW(exchange.dispatch(call.dispatch()), std::domain_error);
    } else if (rank.index() != 3) {
      EXPECT_THAT([&] { exchange.dispatch(call.dispatch()); }, blames(0));
    }
    rank.barrier();
    exchange.set_step(0);
    exchange.exclude({});
    call.expect_round_trip(exchange);
  });
}

TEST(Blame, CanBeFollowedInTheLog) {
  testing::internal::CaptureStderr();
  run_ranks({}, 1, [](Rank& rank) {
    rank.adjust = [](Settings& settings) { settings.log = LogLevel::kDebug; };
    Exchange exchange = rank.connect(SmallCall::config());
    SmallCall(rank).expect_round_trip(exchange);
  });
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "ferry: rank 0: call 1 makes route 0, with 42 tokens of 128 bytes\n"
            "ferry: rank 0: call 2 combines route 0, with 84 rows of 128 bytes\n");
}

TEST(FaultManager, ExcludesWhatAnyRankNames) {
  run_ranks({}, 4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    if (rank.index() < 2) {
      exchange.exclude({2 + rank.index()});
      EXPECT_THAT(exchange.excluded(), ElementsAre(2, 3));
    }
    rank.barrier();
    if (rank.index() == 2) {
      EXPECT_THAT([&] { exchange.exclude({}); }, blames(2));
    }
    rank.barrier();
    // Rank 2 returns without knowing of rank 3.
    if (rank.index() < 3) {
      exchange.include({2});
      EXPECT_THAT(exchange.excluded(), ElementsAre(3));
    }
    rank.barrier();
  });
}

TEST(FaultManager, NamesRanksThatDoNotComeAndLosesNothing) {
  std::latch failed(2);
  run_ranks({}, 4, [&](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(0.3));
    const SmallCall call(rank);
    EXPECT_THAT([&] { exchange.exclude({4}); },
                throws<std::invalid_argument>("a rank in ranks is 4", "0 to 3"));
    rank.barrier();
    if (rank.index() == 0 || rank.index() == 3) {
      EXPECT_THAT([&] { exchange.exclude({1}); }, blames(2));
      failed.arrive_and_wait();
      exchange.exclude({2});
      EXPECT_THAT(exchange.excluded(), ElementsAre(1, 2));
      call.expect_round_trip(exchange);
    }
    rank.barrier();
  });
}

TEST(FaultManager, DropsASecondDeadRankIfAutomatic) {
  run_ranks(kPairs, 4, [](Rank& rank) {
    Config config = SmallCall::config();
    config.auto_exclude = true;
    Exchange exchange = rank.connect(config);
    exchange.set_step(0);
    if (rank.index() == 1 || rank.index() == 2) {
      { const Exchange closed = std::move(exchange); }
      return rank.barrier();
    }
    rank.barrier();
    exchange.exclude({1});
    EXPECT_THAT(exchange.excluded(), ElementsAre(1, 2));
    SmallCall(rank).expect_round_trip(exchange);
  });
}

TEST(FaultManager, RefusesControlMessagesOutOfRange) {
  const auto valid = [](const ControlHeader& head) {
    return ferry::decode(ferry::encode({head}), 4).has_value();
  };
  const uint64_t error_word = make_error_word(Failure::kTimeout, 3);
  EXPECT_TRUE(
      valid({.kind = ControlMessage::kDiagnosis, .number = make_abort_word(error_word, 3), .ranks = 0b1111}));
  EXPECT_FALSE(valid(
      {.kind = ControlMessage::kDiagnosis, .number = make_abort_word(error_word, 3), .ranks = 0b10000}));
  EXPECT_FALSE(valid({.kind = ControlMessage::kQuery, .number = make_abort_word(error_word, 4)}));
  EXPECT_FALSE(valid({.kind = ControlMessage::kQuery, .number = make_error_word(Failure::kTimeout, 4)}));
  EXPECT_FALSE(valid({.kind = ControlMessage::kQuery, .number = 99}));
  EXPECT_FALSE(valid({.kind = ControlMessage::kAllGather + 1}));
  EXPECT_FALSE(ferry::decode(ferry::encode({}).substr(1), 4));
}

}  // namespace
}  // namespace ferry::test
