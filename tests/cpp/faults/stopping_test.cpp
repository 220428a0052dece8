// Ranks that stop making calls, and say so. No timeout here passes within a test's time limit.
#include "fault/stopped_ranks.hpp"
#include "support/processes.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using Stopping = BackendTest;
constexpr double kEndlessSeconds = 3600;

TEST_P(Stopping, RanksThatCloseOrLeaveAreNamedAndALateOneIsNot) {
  run(4, [](Rank& rank) {
    std::optional<Exchange> held = rank.connect(SmallCall::config(kEndlessSeconds));
    Exchange& exchange = *held;
    const SmallCall call(rank);
    exchange.set_step(0);
    call.expect_round_trip(exchange);
    rank.barrier();
    if (rank.index() == 1) held.reset();
    if (rank.index() == 3) exchange.exclude({3});
    rank.barrier();
    const auto trip = [&] { call.expect_round_trip(exchange); };
    if (rank.index() == 0) {
      EXPECT_THAT(trip, throws<PeerError>("ranks 1, 3 did not answer: rank 1 has closed its exchange"));
    }
    rank.barrier();
    if (rank.index() % 2 == 0) {
      EXPECT_THAT(trip, blames(1, 3));
      exchange.exclude({1, 3});
    }
    rank.barrier();
  });
}

TEST_P(Stopping, ACallThatIsCutShortEndsThePeersWait) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kEndlessSeconds));
    const SmallCall call(rank);
    if (rank.index() == 1) {
      DispatchArgs args = call.dispatch();
      args.allocator = [&](Output what, std::int64_t, std::int64_t bytes) {
        return what == Output::kX ? throw std::bad_alloc() : rank.allocate(bytes);
      };
      EXPECT_THROW(exchange.dispatch(args), std::bad_alloc);
    } else {
      EXPECT_THAT([&] { call.expect_round_trip(exchange); },
                  throws<PeerError>("rank 1 had its call cut short"));
    }
    rank.barrier();
  });
}

/// Begins a step with a dispatch that has too little capacity on rank 0, and sends its combine.
Pending<void> send_after_overflow(const Rank& rank, Exchange& exchange, const SmallCall& call,
                                  Dispatched& got) {
  exchange.set_step(0);
  DispatchArgs args = call.dispatch();
  args.capacity = rank.index() == 0 ? 8 : 2 * SmallCall::kTokens;
  got = exchange.dispatch(args);
  return exchange.send(call.combine(got));
}

TEST_P(Stopping, ACallThatWasSentBeforeAnOverflowShowedFailsWithIt) {
  run(2, [](Rank& rank) {
    Config config = SmallCall::config(kEndlessSeconds);
    config.auto_exclude = true;
    Exchange exchange = rank.connect(config);
    const SmallCall call(rank);
    Dispatched got;
    const Pending<void> combine = send_after_overflow(rank, exchange, call, got);
    DispatchArgs args = call.dispatch();
    args.capacity = 2 * SmallCall::kTokens;
    Pending<Dispatched> ahead;
    if (rank.index() == 1) ahead = exchange.send(args);
    const auto receive = [&](const auto& pending) {
      return [&] {
        exchange.receive(pending, rank.stream());
        exchange.synchronize();
      };
    };
    EXPECT_THAT(receive(combine), throws<Error>("capacity"));
    if (rank.index() == 1) {
      EXPECT_THAT(receive(ahead), throws<Error>("rank 0 has stopped after this error: capacity is 8"));
    }
    rank.barrier();
    exchange.exclude({});
    EXPECT_THAT(exchange.excluded(), testing::IsEmpty());
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

/// Rank 0 begins its step anew, while rank 1 has sent the next layer of the old one.
TEST_P(Stopping, AStepThatIsRedoneAfterAnOverflowMeetsNoCallOfTheOldOne) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kEndlessSeconds));
    const SmallCall call(rank);
    Dispatched got;
    const Pending<void> combine = send_after_overflow(rank, exchange, call, got);
    DispatchArgs args = call.dispatch();
    args.capacity = 2 * SmallCall::kTokens;
    Pending<Dispatched> next;
    if (rank.index() == 1) next = exchange.send(args);
    const auto receive = [&](const auto& pending) {
      exchange.receive(pending, rank.stream());
      exchange.synchronize();
    };
    EXPECT_THAT([&] { receive(combine); }, throws<Error>("capacity"));
    const auto go_on = [&] { receive(rank.index() == 0 ? exchange.send(args) : next); };
    EXPECT_THAT(go_on, throws<Error>("since rows beyond capacity were raised is true on rank 0 and false"));
    rank.barrier();
    exchange.exclude({});
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Stopping,
                         testing::Values(Platform{Backend::kCpu, Net::kShuffled, 2}, Platform{Backend::kCuda},
                                         Platform{Backend::kCuda, Net::kTcp, 2}),
                         platform_name);

/// Rank 0 waits in call 2. All its peers stopped at the same moment, so the last one's delay covers them all.
TEST(StoppedRanks, OnlyWaitsThatCannotEndAreInVain) {
  const auto after = [](uint64_t epoch) {
    Progress progress;
    for (uint64_t call = 1; call <= epoch; ++call) {
      progress.headers_sent[Progress::entry_of(call)] = sequence(call);
      progress.done[Progress::entry_of(call)] = call;
    }
    return progress;
  };
  Progress waiting = after(1);
  waiting.headers_sent[Progress::entry_of(2)] = sequence(2);
  const auto send = [](const RankSet& /*to*/, const ControlMessage& /*message*/) -> uint64_t { return 0; };
  StoppedRanks aware(0, send, [&] { return waiting; });
  StoppedRanks unaware(0, send, [&] { return waiting; });
  const auto tell = [&](int rank, Stop::Reason reason, const Progress& progress, uint64_t serial = 1) {
    for (StoppedRanks* each : {&aware, &unaware}) {
      each->on_message(
          rank,
          {{.kind = ControlMessage::kStopped, .serial = serial, .number = reason, .progress = progress}});
    }
  };
  tell(1, Stop::kClosed, after(2));
  tell(2, Stop::kClosed, waiting);
  tell(3, Stop::kOwnError, after(1));
  tell(4, Stop::kOwnError, after(1));
  tell(5, Stop::kNone, {}, 2);
  tell(5, Stop::kSharedError, after(1));
  tell(6, Stop::kSharedError, after(2));
  tell(7, Stop::kSharedError, after(1));
  aware.on_refusal(4);
  unaware.on_refusal(4);

  RankSet for_aware;
  RankSet for_unaware;
  int later_probes = 0;
  ASSERT_TRUE(eventually([&] {
    for_unaware |= unaware.tick(true);
    const RankSet latest = aware.tick(false);
    for_aware |= latest;
    later_probes += for_unaware[7] && latest.any() ? 1 : 0;
    return later_probes == 2;
  }));
  EXPECT_THAT(ranks_in(for_aware), testing::ElementsAre(2, 4));
  EXPECT_THAT(ranks_in(for_unaware), testing::ElementsAre(2, 4, 7));
}

}  // namespace
}  // namespace ferry::test
