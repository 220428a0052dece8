// Matchers and lists of platforms that the fault tests share.
#pragma once

#include <cstdlib>

#include "support/scenario.hpp"

namespace ferry::test {

template <class... Ranks>
auto blames(Ranks... ranks) {
  return testing::Throws<PeerError>(testing::Property(&PeerError::ranks, testing::ElementsAre(ranks...)));
}

/// Runs seeded round trips without the `excluded` ranks.
inline void run_scenarios(Rank& rank, Exchange& exchange, Bounds bounds, std::vector<int> excluded,
                          unsigned first_seed, unsigned seeds) {
  bounds.excluded = std::move(excluded);
  bounds.quantized_one_in = 6;
  for (unsigned seed = first_seed; seed < first_seed + seeds; ++seed) {
    Scenario(seed, bounds).run(rank, exchange);
  }
}

/// Reads a count from an environment variable, which allows a longer run than usual.
inline int count_from(const char* name, int usual) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no rank runs yet.
  return text != nullptr ? std::stoi(text) : usual;
}

/// Each backend in one node, and across nodes on the shuffled network.
inline std::vector<Platform> simulated_platforms() {
  std::vector<Platform> platforms = node_platforms();
  for (const Platform& platform : shuffled_platforms()) platforms.push_back(platform);
  return platforms;
}

/// The simulated platforms, and real networks.
inline std::vector<Platform> fault_platforms() {
  std::vector<Platform> platforms = simulated_platforms();
  platforms.insert(
      platforms.end(),
      {{Backend::kCpu, Net::kTcp, 2}, {Backend::kCuda, Net::kTcp, 2}, {Backend::kCpu, Net::kNixl, 2}});
  return platforms;
}

}  // namespace ferry::test
