// Warps that post their own writes, on a GPU-initiated transport that delays and reorders them.
#include <atomic>
#include <cstring>

#include "runtime/impl.hpp"
#include "support/round_trip.hpp"
#include "support/simulated_device.hpp"
#include "support/simulated_gpu_transport.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

struct GpuInitiatedSetup {
  std::vector<int> cliques;  ///< Indexed by rank.
  GpuTransportOptions options{};
  int lanes = 1;
  Toggle gpu_direct = Toggle::kAuto;
};

using Connect = std::function<Exchange(Config)>;

void run_gpu_initiated(const GpuInitiatedSetup& setup,
                       const std::function<void(Rank&, const Connect&)>& body) {
  const auto ranks = static_cast<int>(setup.cliques.size());
  const std::vector<Group> groups = thread_groups(ranks, 60);
  run_ranks({}, ranks, [&](Rank& rank) {
    GpuTransportOptions options = setup.options;
    options.seed = options.seed * kMaxRanks + rank.index();
    const auto make_device = [&](Settings& settings) {
      settings.log = LogLevel::kOff;
      settings.gpu_direct = setup.gpu_direct;
      return make_simulated_device(settings, {setup.lanes, options.seed, setup.cliques});
    };
    const auto find = [&](const std::string& /*plugin*/, const ProviderQuery& /*query*/) {
      return std::vector{make_simulated_gpu_transport(options)};
    };
    body(rank, [&](Config config) {
      config.device = "cpu";
      config.transport = "nvshmem";
      return Exchange(std::make_unique<Exchange::Impl>(groups[rank.index()], config, make_device, find));
    });
  });
}

/// The sweep ends without a barrier, so a message that a call leaves undelivered is lost.
void sweep_gpu_initiated(const GpuInitiatedSetup& setup, Bounds bounds, int window_tokens, unsigned seeds) {
  bounds.ranks = static_cast<int>(setup.cliques.size());
  std::vector<Scenario> scenarios;
  scenarios.reserve(seeds);
  for (unsigned seed = 0; seed < seeds; ++seed) scenarios.emplace_back(setup.options.seed + seed, bounds);
  run_gpu_initiated(setup, [&](Rank& rank, const Connect& connect) {
    Config config = Scenario::config(bounds, window_tokens);
    config.direct_bytes += rank.index() * std::int64_t{70000};
    Exchange exchange = connect(config);
    for (const Scenario& scenario : scenarios) scenario.run(rank, exchange);
  });
}

/// The parameter is `GpuTransportOptions::quiets`.
using GpuTransports = testing::TestWithParam<bool>;

TEST_P(GpuTransports, BatchesWithinTheWindow) {
  sweep_gpu_initiated({{0, 0, 1, 1}, {31000, true, GetParam()}}, {}, 100, 6);
  sweep_gpu_initiated({{0, 1, 2, 1, 1}, {32000, false, GetParam()}}, {}, 100, 4);
}

TEST_P(GpuTransports, BatchesOfManyMessages) {
  const Bounds bounds{.tokens = 300, .experts = 12};
  sweep_gpu_initiated({{0, 1, 0}, {33000, true, GetParam()}}, bounds, 1, 3);
  sweep_gpu_initiated({{0, 1, 2}, {34000, false, GetParam()}}, bounds, 1, 2);
}

TEST_P(GpuTransports, Warps) {
  if (kSanitized) GTEST_SKIP() << "sanitizers cannot follow swapcontext";
  sweep_gpu_initiated({{0, 1, 2}, {35000, true, GetParam(), {}}, 32}, {.tokens = 60, .experts = 6}, 1, 1);
}

TEST_P(GpuTransports, FourCallsOverlapAndEndInAnyOrder) {
  const Bounds bounds{.ranks = 3, .tokens = 24, .experts = 12};
  std::vector<Scenario> scenarios;
  scenarios.reserve(kSlots);
  for (unsigned seed = 0; seed < kSlots; ++seed) scenarios.emplace_back(36000 + seed, bounds);
  run_gpu_initiated({{0, 1, 1}, {36000, true, GetParam()}}, [&](Rank& rank, const Connect& connect) {
    Config config = Scenario::config(bounds, 24);
    config.direct_bytes *= kSlots;
    Exchange exchange = connect(config);
    std::vector<std::unique_ptr<RoundTrip>> trips(kSlots);
    for (int i = 0; i < kSlots; ++i) trips[i] = std::make_unique<RoundTrip>(scenarios[i], rank, exchange);
    std::mt19937 random(1);
    for (const auto step :
         {&RoundTrip::send_dispatch, &RoundTrip::receive_dispatch, &RoundTrip::send_combine,
          &RoundTrip::receive_combine, &RoundTrip::send_dispatch, &RoundTrip::receive_dispatch}) {
      std::shuffle(trips.begin(), trips.end(), random);
      for (const auto& trip : trips) (*trip.*step)();
    }
  });
}

Config room_for_packets(double timeout_seconds) {
  return {.window_bytes = window_bytes_for({4, SmallCall::kExperts, 2 * SmallCall::kHidden, 4, 64}),
          .timeout_seconds = timeout_seconds};
}

DispatchArgs as_packet(const SmallCall& call) {
  DispatchArgs args = call.dispatch();
  args.capacity = 2 * SmallCall::kTokens;
  return args;
}

/// Each combine has four messages, so the third send half gets its credits only if the peers unpack the
/// first.
TEST_P(GpuTransports, OpenCallsOutgrowTheInboxes) {
  run_gpu_initiated({{0, 1, 1, 2}, {36500, true, GetParam()}}, [](Rank& rank, const Connect& connect) {
    const Sizing sizing{4, SmallCall::kExperts, 2 * SmallCall::kHidden, 2, SmallCall::kTokens};
    Exchange exchange = connect({.window_bytes = window_bytes_for(sizing),
                                 .timeout_seconds = 20,
                                 .message_bytes = 4096,
                                 .low_latency = sizing});
    const SmallCall call(rank);
    const Dispatched got = exchange.dispatch(call.dispatch());
    const int64_t before = exchange.stats().net_writes;
    std::vector<Pending<void>> open(kSlots);
    for (Pending<void>& pending : open) pending = exchange.send(call.combine(got));
    EXPECT_EQ(exchange.stats().net_writes - before, 2 * kSlots * kOutboxes);
    for (const int i : {3, 0, 2, 1}) {
      std::memset(call.out.get(), 0, call.result().size() * sizeof(float));
      exchange.receive(open[i]);
      EXPECT_THAT(call.result(), testing::Each(2.0F));
    }
    EXPECT_EQ(exchange.stats().fallbacks, 0);
  });
}

/// Rank 0 sends four calls while rank 1 has received none of the four before, so it takes all eight inboxes.
TEST_P(GpuTransports, SendsWaitForNoPeer) {
  run_gpu_initiated({{0, 1}, {37000, true, GetParam()}}, [](Rank& rank, const Connect& connect) {
    Exchange exchange = connect(room_for_packets(5));
    const SmallCall call(rank);
    std::array<Pending<Dispatched>, kSlots> open;
    const auto send = [&] { std::ranges::generate(open, [&] { return exchange.send(as_packet(call)); }); };
    const auto receive = [&] {
      for (const Pending<Dispatched>& pending : open) {
        const Dispatched got = exchange.receive(pending, nullptr);
        EXPECT_THAT(rank.download<float>(got.x, size_t{2} * SmallCall::kTokens * SmallCall::kHidden),
                    testing::Each(1.0F));
      }
    };
    send();
    for (int turn = 0; turn < 6; ++turn) {
      rank.barrier();
      if (turn % 2 != rank.index()) continue;
      receive();
      send();
    }
    rank.barrier();
    receive();
  });
}

INSTANTIATE_TEST_SUITE_P(, GpuTransports, testing::Bool(),
                         [](const auto& info) { return info.param ? "Quieting" : "Counting"; });

TEST(GpuTransportWaits, ForLostSignalsAreBounded) {
  for (const bool credits : {false, true}) {
    const auto loses = [&](const PutDescriptor& lost) {
      return lost.rank == 0 && lost.signal.is_credit() == credits;
    };
    run_gpu_initiated({{0, 1}, {38000, true, false, loses}}, [&](Rank& rank, const Connect& connect) {
      // Only rank 0 gives up by itself.
      Exchange exchange = connect(room_for_packets(rank.index() == 0 ? 1 : 20));
      const SmallCall call(rank);
      int calls = 0;
      const auto go_on = [&] {
        for (; calls <= kInboxes; ++calls) exchange.dispatch(as_packet(call));
      };
      EXPECT_THAT(go_on, throws<PeerError>());
      if (rank.index() == 0) {
        EXPECT_EQ(calls, credits ? kInboxes : 0);
      }
      rank.barrier();
    });
  }
}

TEST(GpuTransportTotals, AreWhatWasPosted) {
  std::array<std::atomic<int64_t>, 2> bytes{};
  std::array<std::atomic<int64_t>, 2> writes{};
  const auto count = [&](const PutDescriptor& request) {
    bytes.at(1 - request.rank) += request.bytes + 8;
    writes.at(1 - request.rank) += request.bytes > int64_t{sizeof(MessageHeader)} ? 1 : 0;
    return false;
  };
  run_gpu_initiated({{0, 1}, {39000, true, false, count}}, [&](Rank& rank, const Connect& connect) {
    Exchange exchange = connect(SmallCall::config());
    SmallCall(rank).expect_round_trip(exchange);
    const Stats stats = exchange.stats();
    EXPECT_GT(stats.net_bytes_sent, 2 * SmallCall::kTokens * SmallCall::kHidden * 4);
    EXPECT_EQ(stats.net_bytes_sent, bytes.at(rank.index()));
    EXPECT_EQ(stats.net_writes, writes.at(rank.index()));
  });
}

TEST(GpuTransportSetUp, RefusesNewProcesses) {
  run_gpu_initiated({{0, 1}}, [](Rank& /*rank*/, const Connect& connect) {
    Config config = SmallCall::config();
    config.max_ranks = 3;
    EXPECT_THAT([&] { connect(config); },
                throws<Error>("max_ranks cannot work", "needs all ranks", "libfabric"));
    Exchange exchange = connect(SmallCall::config());
    EXPECT_THAT([&] { exchange.invite(1); },
                throws<Error>("invite cannot work", "needs all ranks", "libfabric"));
  });
}

TEST(GpuTransportSetUp, RefusesHostMemory) {
  run_gpu_initiated({{0, 1}, {}, 1, Toggle::kOff}, [](Rank& /*rank*/, const Connect& connect) {
    EXPECT_THAT([&] { connect(SmallCall::config()); }, throws<Error>("FERRY_GPU_DIRECT is off", "unset it"));
  });
}

}  // namespace
}  // namespace ferry::test
