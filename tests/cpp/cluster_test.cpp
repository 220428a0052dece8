// Groups of several nodes: their sizes, their memory and their traffic.
#include <numeric>

#include "support/scenario.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

using testing::ElementsAreArray;

void expect_exact(Platform platform, const Bounds& bounds, int window_tokens, unsigned seed) {
  const Scenario scenario(seed, bounds);
  run_ranks(platform, bounds.ranks, [&](Rank& rank) {
    Config config = Scenario::config(bounds, window_tokens);
    if (bounds.ranks > 8) config.timeout_seconds = 200;
    Exchange exchange = rank.connect(config, seed);
    EXPECT_EQ(exchange.nodes().back(),
              (bounds.ranks - 1) / std::min(platform.ranks_per_node, bounds.ranks - 1));
    scenario.run(rank, exchange);
    rank.barrier();
  });
}

using Cluster = BackendTest;

TEST_P(Cluster, TwoNodesOfAnySize) {
  for (const int size : {1, 2, 4}) {
    expect_exact({backend(), GetParam().net, size}, {2 * size, 4, 512, 4, 2, true}, 4, size);
  }
}

TEST_P(Cluster, AnyNumberOfNodes) {
  for (const int ranks : {3, 5, 6}) {
    expect_exact({backend(), GetParam().net, 1}, {ranks, 4, 512, 2 * ranks, 2, true}, 4, ranks);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , Cluster,
    testing::Values(Platform{Backend::kCpu, Net::kShuffled}, Platform{Backend::kCpu, Net::kTcp},
                    Platform{Backend::kCpu, Net::kShm}, Platform{Backend::kCpu, Net::kVerbs},
                    Platform{Backend::kCuda, Net::kShuffled}, Platform{Backend::kCuda, Net::kTcp}),
    platform_name);

using LargeCluster = BackendTest;

TEST_P(LargeCluster, BatchesOwnNoQueueEntries) {
  for (const int tokens : {21'845, 65'536}) {
    expect_exact({backend(), GetParam().net, 1}, {2, tokens, 8, 4, 2, true}, tokens, tokens);
  }
}

TEST_P(LargeCluster, Of24And64Ranks) {
  if (backend() == Backend::kCuda) GTEST_SKIP() << "too many ranks for one GPU";
  for (const int ranks : {24, 64}) {
    expect_exact({backend(), GetParam().net, 8}, {ranks, 12, 16, 2 * ranks, 8, true}, 4, ranks);
  }
}

INSTANTIATE_TEST_SUITE_P(, LargeCluster,
                         testing::Values(Platform{Backend::kCpu, Net::kShuffled},
                                         Platform{Backend::kCpu, Net::kTcp},
                                         Platform{Backend::kCpu, Net::kShm},
                                         Platform{Backend::kCuda, Net::kTcp}),
                         platform_name);

TEST(HugeCluster, Of192And256Ranks) {
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  expect_exact({Backend::kCpu, Net::kShuffled, kMaxNodeRanks}, {192, 4, 16, 384, 2, true}, 4, 192);
  expect_exact({Backend::kCpu, Net::kShuffled, 8}, {256, 4, 16, 512, 8, true}, 4, 256);
}

TEST(HugeCluster, OfMoreNodesThanLanes) {
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  for (const unsigned seed : {1, 2}) {
    expect_exact({Backend::kOneLane, Net::kShuffled, 1}, {33, 2, 16, 33, 2, true}, 2, seed);
  }
}

TEST(PeerAccess, DecidesTheNodes) {
  const Bounds bounds{.ranks = 4};
  const Scenario scenario(3, bounds);
  for (const std::vector<int>& cliques : {std::vector{0, 0, 1, 1}, {0, 1, 2, 3}, {0, 1, 1, 0}}) {
    run_ranks({Backend::kCpu, Net::kShuffled}, 4, [&](Rank& rank) {
      rank.cliques = cliques;
      Exchange exchange = rank.connect(Scenario::config(bounds, 8));
      EXPECT_THAT(exchange.nodes(), ElementsAreArray(cliques));
      scenario.run(rank, exchange);
    });
  }
}

TEST(PeerAccess, IsNamedWhenThereIsNoNetworkEither) {
  run_ranks({Backend::kCpu, Net::kShuffled}, 4, [](Rank& rank) {
    rank.cliques = {0, 0, 1, 1};
    rank.has_network = rank.index() != 3;
    EXPECT_THAT([&] { rank.connect(SmallCall::config()); },
                throws<Error>("set-up failed on rank 3: no NIC",
                              "rank 0 cannot map the window of ranks 2, 3: no peer access"));
  });
}

constexpr Sizing kDeepSeek{64, 256, 7168, 8, 4096};

TEST(ClusterMemory, Of64RanksStaysUnder512Megabytes) {
  if (kSanitized) GTEST_SKIP() << "too large for a sanitizer's shadow";
  run_ranks({Backend::kCpu, Net::kShuffled, 8}, 64, [](Rank& rank) {
    const Exchange exchange = rank.connect(
        {.window_bytes = window_bytes_for(kDeepSeek), .message_bytes = message_bytes_for(kDeepSeek)});
    EXPECT_LE(exchange.window_bytes(), 512'000'000);
  });
}

/// Half of the tokens go to both ranks of the other node, and the rest stay.
TEST(Traffic, IsOneRowPerTokenAndNodeInFewWrites) {
  constexpr int64_t kHidden = 7168;
  for (const int64_t tokens : {128, 1024}) {
    run_ranks({Backend::kCpu, Net::kShuffled, 2}, 4, [&](Rank& rank) {
      rank.rails = 2;
      Exchange exchange = rank.connect({.window_bytes = window_bytes_for({4, 4, kHidden, 2, tokens})});
      std::vector<int32_t> ids;
      for (int token = 0; token < tokens; ++token) ids.insert(ids.end(), {token % 2 * 2, token % 2 * 2 + 1});
      const Buffer x = rank.upload(std::vector<uint16_t>(tokens * kHidden));
      const Buffer out = rank.allocate(tokens * kHidden * 2);
      const Dispatched got = exchange.dispatch(
          {.x = {x.get(), tokens, kHidden}, .routing = {ids.data(), Routing::Kind::kInt32, 2, 4}});
      const Stats there = exchange.stats();
      exchange.combine({.y = {got.x.get(), got.rows, kHidden}, .route = got.route, .out = out.get()});
      const Stats both = exchange.stats();

      const int64_t payload = tokens / 2 * kHidden * 2;
      for (const auto& [bytes, writes] :
           {std::pair{there.net_bytes_sent, there.net_writes},
            {both.net_bytes_sent - there.net_bytes_sent, both.net_writes - there.net_writes}}) {
        EXPECT_GE(bytes, payload);
        EXPECT_LE(bytes, payload + payload / 100);
        EXPECT_GE(bytes / writes, 256 << 10);
        EXPECT_LE(writes, tokens == 128 ? 2 * rank.rails : tokens);
      }
    });
  }
}

}  // namespace
}  // namespace ferry::test
