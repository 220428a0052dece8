// Peers that are silent, late or gone, or that make a different call.
#include <cmath>
#include <thread>

#include "support/faults.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::Each;
using testing::IsNan;

constexpr double kShort = 0.5;

/// The matchers call what they test again to explain a failure, which a failed exchange tolerates.
using Failures = BackendTest;

TEST_P(Failures, SilentRanksAreNamedInDispatch) {
  run(4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kShort));
    const SmallCall call(rank);
    rank.barrier();
    if (rank.index() % 2 == 0) {
      const auto dispatch = [&] { exchange.dispatch(call.dispatch()); };
      EXPECT_THAT(dispatch, blames(1, 3));
      EXPECT_THAT(dispatch, throws<PeerError>("ranks 1, 3", "0.5 s"));
      EXPECT_NO_THROW(exchange.finish());
    }
    rank.barrier();
  });
}

TEST_P(Failures, FailedCombineLeavesNoPlausibleRows) {
  run(3, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(2 * kShort));
    const SmallCall call(rank);
    const Dispatched got = exchange.dispatch(call.dispatch());
    exchange.synchronize();
    rank.barrier();
    if (rank.index() != 2) {
      const auto combine = [&] {
        exchange.combine(call.combine(got));
        exchange.finish();
      };
      EXPECT_THAT(combine, blames(2));
      EXPECT_THAT(call.result(), Each(IsNan()));
    }
    rank.barrier();
  });
}

TEST_P(Failures, SilenceIsReportedWithoutAHostWait) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kShort));
    const SmallCall call(rank);
    if (rank.index() == 0) {
      DispatchArgs args = call.dispatch();
      args.capacity = 8;
      Buffer x;
      args.allocator = [&](Output what, std::int64_t, std::int64_t bytes) {
        return what == Output::kX ? x = rank.allocate(bytes) : rank.allocate(bytes);
      };
      const auto dispatch = [&] {
        exchange.dispatch(args);
        exchange.synchronize();
      };
      EXPECT_THAT(dispatch, blames(1));
      EXPECT_THAT(rank.download<float>(x, size_t{8} * SmallCall::kHidden), Each(IsNan()));
    }
    rank.barrier();
  });
}

TEST_P(Failures, LateRankLearnsThatItWasLate) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kShort));
    const SmallCall call(rank);
    if (rank.index() == 1) rank.barrier();
    const auto dispatch = [&] {
      exchange.dispatch(call.dispatch());
      exchange.synchronize();
    };
    EXPECT_THAT(dispatch, blames(1));
    if (rank.index() == 0) rank.barrier();
  });
}

TEST_P(Failures, SlowRankIsWaitedFor) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    SmallCall(rank).expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Failures, DifferentCallsAreAnError) {
  for (const bool other_operation : {false, true}) {
#ifdef __SANITIZE_THREAD__
    // No barrier opens a call, so two operations write to one slot. Neither reads it before the headers.
    if (other_operation) continue;
#endif
    run(2, [&](Rank& rank) {
      Exchange exchange = rank.connect(SmallCall::config());
      const SmallCall call(rank);
      const Dispatched got = exchange.dispatch(call.dispatch());
      exchange.synchronize();
      rank.barrier();
      const auto differ = [&] {
        DispatchArgs args = call.dispatch();
        if (rank.index() == 1) args.x.columns /= 2;
        if (rank.index() == 1 && other_operation) {
          exchange.combine(call.combine(got));
        } else {
          exchange.dispatch(args);
        }
        exchange.synchronize();
      };
      EXPECT_THAT(differ, throws<Error>("made a different call",
                                        other_operation ? "the operation is a " : "the width of x is "));
      rank.barrier();
    });
  }
}

TEST_P(Failures, DispatchCutShortLeavesNoRankWaiting) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(kShort));
    const SmallCall call(rank);
    DispatchArgs args = call.dispatch();
    if (rank.index() == 1) {
      args.allocator = [&](Output what, std::int64_t, std::int64_t bytes) {
        return what == Output::kX ? throw std::bad_alloc() : rank.allocate(bytes);
      };
      EXPECT_THROW(exchange.dispatch(args), std::bad_alloc);
      EXPECT_THAT([&] { exchange.dispatch(args); }, throws<Error>("cut short"));
    } else {
      const auto dispatch = [&] {
        exchange.dispatch(args);
        exchange.synchronize();
      };
      EXPECT_THAT(dispatch, blames(1));
    }
    rank.barrier();
  });
}

TEST_P(Failures, TooManyRowsFailOnAllRanks) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    const SmallCall call(rank);
    const Buffer ids = rank.upload(std::vector<std::int64_t>{0, 1});
    DispatchArgs args = call.dispatch();
    args.x.count = 1;
    args.routing.data = ids.get();
    args.align = rank.index() == 0 ? kMaxRows : 1;
    const auto dispatch = [&] {
      exchange.dispatch(args);
      exchange.synchronize();
    };
    EXPECT_THAT(dispatch, throws<Error>("give rank 0 more rows", "1073741824"));
    rank.barrier();
  });
}

TEST_P(Failures, SetUpFailsAlikeOnAllRanks) {
  run(3, [](Rank& rank) {
    Config config = SmallCall::config();
    config.window_bytes *= rank.index() == 2 ? 2 : 1;
    EXPECT_THAT([&] { rank.connect(config); }, throws<Error>("rank 2 and rank 0 disagree on window_bytes"));
    config = SmallCall::config();
    config.direct_bytes = rank.index() == 1 ? std::int64_t{1} << 50 : 0;
    EXPECT_THAT([&] { rank.connect(config); }, throws<Error>("set-up failed on rank 1"));
    Exchange exchange = rank.connect(SmallCall::config());
    SmallCall(rank).expect_round_trip(exchange);
    rank.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, Failures, testing::ValuesIn(all_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
