// Tests of calls that run in two halves, and of what a low-latency call does without waiting for its peers.
#include <thread>

#include "support/round_trip.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::Each;

Config large_config(double timeout_seconds = 20) {
  return {.window_bytes = window_bytes_for({4, SmallCall::kExperts, 2 * SmallCall::kHidden, 4, 64}),
          .direct_bytes = 1 << 20,
          .timeout_seconds = timeout_seconds};
}

DispatchArgs with_capacity(const SmallCall& call, int ranks) {
  DispatchArgs args = call.dispatch();
  args.capacity = ranks * SmallCall::kTokens;
  return args;
}

using Halves = BackendTest;

void overlap_four_calls(Platform platform, bool sized) {
  const Bounds bounds{.ranks = 4, .tokens = 24, .experts = 12, .quantized_one_in = 4};
  const unsigned rounds = platform.backend == Backend::kWarps ? 1 : 4;
  std::vector<Scenario> scenarios;
  scenarios.reserve(4 * rounds);
  for (unsigned seed = 0; seed < 4 * rounds; ++seed) scenarios.emplace_back(21000 + seed, bounds);
  run_ranks(platform, bounds.ranks, [&](Rank& rank) {
    Config config = Scenario::config(bounds, 24);
    if (sized) config.low_latency = {bounds.ranks, bounds.experts, bounds.hidden / 4, bounds.topk, 48};
    config.direct_bytes *= 4;
    Exchange exchange = rank.connect(config, 21001);
    std::mt19937 random(1);
    for (unsigned round = 0; round < rounds; ++round) {
      std::vector<std::unique_ptr<RoundTrip>> trips;
      trips.reserve(4);
      for (unsigned i = 0; i < 4; ++i) {
        trips.push_back(std::make_unique<RoundTrip>(scenarios[4 * round + i], rank, exchange));
      }
      for (const auto step :
           {&RoundTrip::send_dispatch, &RoundTrip::receive_dispatch, &RoundTrip::send_combine,
            &RoundTrip::receive_combine, &RoundTrip::send_dispatch, &RoundTrip::receive_dispatch}) {
        std::shuffle(trips.begin(), trips.end(), random);
        for (const auto& trip : trips) (*trip.*step)();
      }
    }
    exchange.synchronize();
    rank.barrier();
  });
}

TEST_P(Halves, FourCallsOverlapAndEndInAnyOrder) { overlap_four_calls(GetParam(), false); }
TEST_P(Halves, FourCallsOverlapInPacketsOfSeveralMessages) { overlap_four_calls(GetParam(), true); }

/// A half that needed a peer's half of the same kind would time out.
TEST_P(Halves, RanksCanTakeTurns) {
  constexpr int kRanks = 3;
  for (const bool push : {false, true}) {
    run(kRanks, [&](Rank& rank) {
      rank.push = push;
      Config config = large_config(5);
      if (across()) config.ranks_per_node = 1;
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      const auto in_turn = [&](const auto& half) {
        for (int turn = 0; turn < kRanks; ++turn) {
          if (turn == rank.index()) {
            half();
            exchange.synchronize();
          }
          rank.barrier();
        }
      };
      Pending<Dispatched> dispatching;
      Pending<void> combining;
      Dispatched got;
      in_turn([&] { dispatching = exchange.send(with_capacity(call, kRanks)); });
      const int64_t sent = exchange.stats().link_bytes;
      in_turn([&] { got = exchange.receive(dispatching, rank.stream()); });
      if (!across() && rank.index() == 0) {
        EXPECT_EQ(sent >= SmallCall::kTokens * SmallCall::kHidden * 4, push);
      }
      CombineArgs args = call.combine(got);
      args.rank_partials = true;
      in_turn([&] { combining = exchange.send(args); });
      in_turn([&] { exchange.receive(combining, rank.stream()); });
      EXPECT_THAT(call.result(), Each(2.0F));
      EXPECT_EQ(exchange.stats().host_waits, 0);
      rank.barrier();
    });
  }
}

TEST_P(Halves, MisuseLosesNothing) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(large_config());
    const SmallCall call(rank);
    std::vector<Pending<Dispatched>> open(4);
    for (auto& pending : open) pending = exchange.send(with_capacity(call, 2));
    const auto fifth = [&] { exchange.dispatch(with_capacity(call, 2)); };
    EXPECT_THAT(fifth, throws<std::invalid_argument>("at most 4 calls"));
    exchange.receive(open[1], rank.stream());
    EXPECT_THAT(fifth, throws<std::invalid_argument>("4 calls back"));
    EXPECT_THAT([&] { exchange.receive(open[1], rank.stream()); }, throws<std::invalid_argument>("already"));
    EXPECT_THAT([&] { exchange.receive(Pending<void>()); },
                throws<std::invalid_argument>("not from this exchange"));
    for (const int i : {0, 3, 2}) exchange.receive(open[i], rank.stream());
    call.expect_round_trip(exchange);
    rank.barrier();
  });
}

TEST_P(Halves, SilentRankIsNamedInTheReceiveHalf) {
  run(3, [](Rank& rank) {
    Exchange exchange = rank.connect(large_config(0.5));
    const SmallCall call(rank);
    rank.barrier();
    if (rank.index() != 1) {
      const Pending<Dispatched> pending = exchange.send(with_capacity(call, 3));
      exchange.synchronize();
      try {
        exchange.receive(pending, rank.stream());
        exchange.synchronize();
        ADD_FAILURE() << "no error";
      } catch (const PeerError& error) {
        EXPECT_THAT(error.ranks(), testing::ElementsAre(1));
      }
    }
    rank.barrier();
  });
}

TEST_P(Halves, CallsBehindAFailedDispatchUseNoJunk) {
  if (backend() != Backend::kCuda) GTEST_SKIP() << "only a GPU queues calls behind a failure";
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(large_config(0.5));
    const SmallCall call(rank);
    std::vector<Buffer> memory(16);
    // Read as a route, this is a small batch with very many tasks, and top-k entries far out of range.
    std::vector<std::int32_t> junk(1 << 16, 0x7f7f7f7f);
    junk[3] = 1;
    for (Buffer& buffer : memory) buffer = rank.upload(junk);
    DispatchArgs args = with_capacity(call, 2);
    size_t used = 0;
    args.allocator = [&](Output, std::int64_t, std::int64_t) { return memory.at(used++); };
    rank.barrier();
    const auto queue = [&] {
      exchange.dispatch(args);
      const Dispatched got = exchange.dispatch(args);
      exchange.combine(call.combine(got));
      args.route = got.route;
      exchange.dispatch(args);
      exchange.synchronize();
    };
    if (rank.index() == 0) {
      EXPECT_THAT(queue, throws<PeerError>("rank 1"));
    }
    rank.barrier();
  });
}

/// Rank 1 holds the last two experts' rows. All are overwritten after the signal of the first expert and
/// before that of the second.
TEST_P(Halves, CombineStartsOnEachExpertsSignal) {
  if (backend() != Backend::kCuda && backend() != Backend::kWarps) {
    GTEST_SKIP() << "one lane takes tasks in order";
  }
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(large_config());
    SmallCall call(rank);
    std::vector<std::int64_t> ids(size_t{2} * SmallCall::kTokens, -1);
    for (size_t token = 0; token < 4 && rank.index() == 0; ++token) ids[2 * token] = token < 2 ? 11 : 10;
    call.ids = rank.upload(ids);
    const Dispatched got = exchange.dispatch(with_capacity(call, 2));
    const Buffer signals = rank.upload(std::vector<std::int32_t>{0, 0, 0, 0, 1, 0});
    CombineArgs args = call.combine(got);
    args.ready = {static_cast<const std::int32_t*>(signals.get())};
    args.rank_partials = true;
    exchange.synchronize();
    const std::jthread experts([&] {
      if (rank.index() == 0) return;
      std::this_thread::sleep_for(std::chrono::seconds(1));
      std::vector<float> rows(size_t{4} * SmallCall::kHidden, 5);
      rank.write_meanwhile(got.x.get(), rows.data(), std::ssize(rows) * 4);
      rank.signal_meanwhile(static_cast<std::int32_t*>(signals.get()) + 5, 1);
    });
    exchange.combine(args);
    exchange.synchronize();
    if (rank.index() == 0) {
      EXPECT_EQ(call.result()[0], 5) << "read before its signal";
      EXPECT_EQ(call.result()[size_t{2} * SmallCall::kHidden], 1) << "waited for another expert's signal";
    }
    rank.barrier();
  });
}

/// Rank 0 sends all its tokens to both experts of rank 1, where some blocks are signalled from the start. All
/// rows are overwritten before the other signals, so each sum shows which of its rows had left by then.
TEST_P(Halves, CombineSendsEachBlockOnItsSignal) {
  if (backend() != Backend::kCuda && backend() != Backend::kWarps) {
    GTEST_SKIP() << "one lane looks only 64 rows ahead";
  }
  constexpr int kTokens = 256;
  constexpr int kBlockRows = 64;
  constexpr int kHidden = 8;
  run(2, [&](Rank& rank) {
    const Sizing sizing{2, 4, 2 * kHidden, 2, kTokens};
    Exchange exchange = rank.connect(
        {.window_bytes = window_bytes_for(sizing), .timeout_seconds = 60, .low_latency = sizing});
    const int tokens = rank.index() == 0 ? kTokens : 0;
    std::vector<std::int64_t> pairs;
    for (int token = 0; token < tokens; ++token) pairs.insert(pairs.end(), {2, 3});
    const Buffer ids = rank.upload(pairs);
    const Buffer x = rank.upload(std::vector<float>(size_t{kHidden} * tokens, 1));
    const Buffer out = rank.allocate(int64_t{4} * kHidden * tokens);
    for (const Summation summation : {Summation::kByRank, Summation::kOnce}) {
      const Dispatched got = exchange.dispatch({.x = {x.get(), tokens, kHidden, Type::kFloat32},
                                                .routing = {ids.get(), Routing::Kind::kInt64, 2, 4},
                                                .layout = Layout::kMasked,
                                                .capacity = kTokens,
                                                .stream = rank.stream()});
      const Buffer signals = rank.upload(std::vector<std::int32_t>{0, 1, 0, 1, 0, 0, 1, 1});
      exchange.synchronize();
      rank.barrier();
      const std::jthread experts([&] {
        if (rank.index() == 0) return;
        std::this_thread::sleep_for(std::chrono::seconds(2));
        const std::vector<float> rows(got.rows * kHidden, 5);
        rank.write_meanwhile(got.x.get(), rows.data(), std::ssize(rows) * 4);
        for (int i = 0; i < 8; ++i) rank.signal_meanwhile(static_cast<std::int32_t*>(signals.get()) + i, 1);
      });
      const CombineArgs args{.y = {got.x.get(), got.rows, kHidden, Type::kFloat32},
                             .route = got.route,
                             .out = out.get(),
                             .stream = rank.stream(),
                             .ready = {{static_cast<const std::int32_t*>(signals.get()), 1, kBlockRows}},
                             .num_sms = 1,
                             .summation = summation};
      exchange.receive(exchange.send(args), rank.stream());
      exchange.synchronize();
      const float one_early = summation == Summation::kOnce ? 6 : 10;
      const std::array<float, 4> by_block{10, one_early, one_early, 2};
      std::vector<float> want;
      for (int token = 0; token < tokens; ++token) {
        want.insert(want.end(), kHidden, by_block.at(token / kBlockRows));
      }
      EXPECT_EQ(rank.download<float>(out, want.size()), want);
    }
    rank.barrier();
  });
}

TEST_P(Halves, MissingSignalIsAnError) {
  run(2, [](Rank& rank) {
    Exchange exchange = rank.connect(large_config(rank.index() == 0 ? 0.5 : 20));
    const SmallCall call(rank);
    const Buffer signals = rank.upload(std::vector<std::int32_t>(6, rank.index()));
    rank.barrier();
    const Dispatched got = exchange.dispatch(with_capacity(call, 2));
    CombineArgs args = call.combine(got);
    args.ready = {static_cast<const std::int32_t*>(signals.get())};
    const auto combine = [&] {
      exchange.combine(args);
      exchange.synchronize();
    };
    EXPECT_THAT(combine, throws<Error>("rank 0 waited", "ready signals"));
    rank.barrier();
  });
}

TEST_P(Halves, PoolMayBeOverwrittenAfterTheReceiveHalf) {
  for (const Config& windows : SmallCall::both_windows()) {
    run(2, [&](Rank& rank) {
      Config config = windows;
      config.direct_bytes = 1 << 20;
      Exchange exchange = rank.connect(config);
      const SmallCall call(rank);
      const Dispatched got = exchange.dispatch(with_capacity(call, 2));
      std::vector<float> rows(got.rows * SmallCall::kHidden, 1);
      const int64_t bytes = std::ssize(rows) * 4;
      Buffer y = exchange.allocate(bytes, rank.stream());
      void* const memory = y.get();
      rank.write(memory, rows.data(), bytes);
      CombineArgs args = call.combine(got);
      args.y.data = memory;
      const Pending<void> pending = exchange.send(args);
      y = nullptr;
      EXPECT_NE(exchange.allocate(bytes, rank.stream()).get(), memory);
      if (rank.index() == 1) std::this_thread::sleep_for(std::chrono::milliseconds(200));
      exchange.receive(pending, rank.stream());
      std::fill(rows.begin(), rows.end(), 9);
      rank.write(memory, rows.data(), bytes);
      EXPECT_EQ(exchange.allocate(bytes, rank.stream()).get(), memory);
      EXPECT_THAT(call.result(), Each(2.0F));
      rank.barrier();
    });
  }
}

std::vector<Platform> platforms() {
  std::vector<Platform> platforms = node_platforms();
  for (const Platform& platform : shuffled_platforms()) platforms.push_back(platform);
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) platforms.push_back({backend, Net::kTcp, 2});
  return platforms;
}

INSTANTIATE_TEST_SUITE_P(, Halves, testing::ValuesIn(platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
