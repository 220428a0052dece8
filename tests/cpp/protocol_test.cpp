// Seeded round trips on every backend, against the reference.
#include "support/scenario.hpp"

namespace ferry::test {
namespace {

class Protocol : public BackendTest {
 protected:
  static bool slow() {
    return backend() != Backend::kCuda && across() &&
           (backend() == Backend::kOneLane || GetParam().net != Net::kShuffled || kSanitized);
  }

  /// Runs the scenarios one after another on one exchange, whose window holds about `window_tokens`.
  static void sweep(Bounds bounds, int window_tokens, unsigned first_seed, unsigned seeds,
                    bool local_pass = false) {
    if (!bounds.fast_path && bounds.quantized_one_in == 0) bounds.quantized_one_in = 6;
    // The slow platforms run fewer seeds. Those on real networks differ from the shuffled one only below the
    // protocol.
    const unsigned share = backend() == Backend::kWarps ? 8 : (slow() ? 3 : 1);
    seeds = (seeds + share - 1) / share;
    std::vector<Scenario> scenarios;
    for (unsigned seed = first_seed; seed < first_seed + seeds; ++seed) scenarios.emplace_back(seed, bounds);
    run(bounds.ranks, [&](Rank& rank) {
      Config config = Scenario::config(bounds, window_tokens);
      config.direct_bytes += rank.index() * std::int64_t{5000};
      if (local_pass) {
        rank.adjust = [overlaps = rank.index() != 1](Settings& settings) {
          settings.local_pass = Toggle::kOn;
          settings.overlap_passes = overlaps ? Toggle::kOn : Toggle::kOff;
        };
      }
      Exchange exchange = rank.connect(config, first_seed);
      for (const Scenario& scenario : scenarios) scenario.run(rank, exchange);
      // Freeing pinned memory waits for the other threads' kernels, and holds up their proxies' copies.
      rank.barrier();
    });
  }
};

TEST_P(Protocol, OneRank) { sweep({.ranks = 1}, 40, 0, 40); }

TEST_P(Protocol, BatchesWithinTheWindow) {
  for (const int ranks : {2, 3, 5, 8}) sweep({.ranks = ranks}, 100, ranks * 1000, 24);
}

TEST_P(Protocol, BatchesOfManyPhasesAndRounds) {
  for (const int ranks : {2, 3, 4}) {
    sweep({.ranks = ranks, .tokens = 300, .experts = 12}, 1, ranks * 2000 + 500, 20);
  }
}

TEST_P(Protocol, MoreRanksThanExpertsOrTopk) {
  sweep({.ranks = 7, .tokens = 70, .experts = 9, .topk = 3}, 2, 11000, 24);
}

TEST_P(Protocol, TopkAboveTheLaneCount) {
  sweep({.ranks = 3, .tokens = 20, .experts = 90, .topk = kMaxTopk}, 4, 12000, 16);
  sweep({.ranks = 2, .tokens = 35, .hidden = 32, .experts = 5, .topk = kMaxTopk, .exact = true}, 4, 12500, 4);
}

TEST_P(Protocol, MaxExperts) {
  sweep({.ranks = 3, .tokens = 300, .hidden = 16, .experts = kMaxExperts, .exact = true}, 64, 13000, 3);
  sweep({.ranks = 2, .tokens = 6, .hidden = 16, .experts = kMaxExperts}, 64, 13500, 6);
}

TEST_P(Protocol, LongRows) {
  sweep({.ranks = 3, .tokens = 12, .hidden = 12000, .experts = 6, .topk = 4}, 2, 14000, 12);
}

/// Rows of several blocks and units, in both modes, and sums of more operands than lanes.
TEST_P(Protocol, QuantizedCombines) {
  const Bounds usual{.ranks = 4, .tokens = 12, .hidden = 1300, .experts = 8, .quantized_one_in = 1};
  sweep(usual, 40, 19000, 8);
  sweep(usual, 1, 19100, 8);
  if (!across()) sweep(usual, 1, 19200, 8, true);
  const Bounds wide{.tokens = 3, .hidden = 520, .topk = 50, .exact = true, .quantized_one_in = 1};
  sweep(wide, 4, 19300, 3);
}

TEST_P(Protocol, ManyRanks) {
  if (backend() == Backend::kCuda) return sweep({.ranks = 16, .tokens = 70, .experts = 64}, 8, 15000, 8);
  if (backend() != Backend::kCpu) {
    return sweep({.ranks = 34, .tokens = 6, .hidden = 16, .experts = 70}, 2, 15000, 2);
  }
  sweep({.ranks = across() ? 24 : kMaxNodeRanks, .tokens = 8, .hidden = 16, .experts = 200, .exact = true}, 2,
        15000, 2);
}

/// Tagged batches, plain ones and both together, with rows that end within a piece or take several chunks.
TEST_P(Protocol, FastPaths) {
  if (across() || (backend() != Backend::kWarps && backend() != Backend::kCuda)) {
    GTEST_SKIP() << "it has none";
  }
  const std::vector<std::vector<int>> batches{{1, 2, 3}, {20, 37, 17}, {0, 40, 2}};
  unsigned seed = 17000;
  for (const int hidden : {272, 4112}) {
    for (const std::vector<int>& tokens : batches) {
      sweep({3, 40, hidden, hidden > 1000 ? 8 : 40, hidden > 1000 ? 3 : 10, true, {}, tokens, true}, 200,
            seed += 100, 48);
    }
  }
}

/// In one round and in many, with more ranks than top-k, and with more operands than lanes. All ranks but
/// one overlap their passes.
TEST_P(Protocol, LocalPass) {
  if (across()) GTEST_SKIP() << "it has none";
  sweep({.ranks = 3, .tokens = 60}, 100, 18000, 24, true);
  sweep({.ranks = 3, .tokens = 300, .hidden = 256, .experts = 12}, 1, 18100, 24, true);
  sweep({.ranks = 7, .tokens = 70, .hidden = 512, .experts = 9, .topk = 3}, 1, 18200, 16, true);
  sweep({.ranks = 3, .tokens = 20, .experts = 90, .topk = kMaxTopk}, 4, 18300, 8, true);
}

/// Ids that repeat, in segments of several tiles and in several rounds of lists. Above top-8 only the tasks
/// have a fast path.
TEST_P(Protocol, FastPlanning) {
  if (across() || (backend() != Backend::kWarps && backend() != Backend::kCuda)) {
    GTEST_SKIP() << "it has none";
  }
  unsigned seed = 22000;
  for (const int topk : {1, 5, 8, 11, 32}) {
    for (const int window_tokens : {1, 400}) {
      sweep({.ranks = 3, .tokens = 140, .hidden = 16, .experts = 20, .topk = topk, .exact = true},
            window_tokens, seed += 100, 24);
    }
  }
}

/// Every third first seed pushes. The small windows take many rounds, or leave a dispatch to the rings.
TEST_P(Protocol, Pushed) {
  if (across()) GTEST_SKIP() << "only small batches are";
  sweep({.ranks = 3, .tokens = 300, .hidden = 256, .experts = 12}, 1, 21000, 24);
  sweep({.ranks = 7, .tokens = 70, .hidden = 512, .experts = 9, .topk = 3}, 1, 21300, 16);
  sweep({.ranks = 3, .tokens = 90, .experts = 90, .topk = kMaxTopk}, 4, 21600, 8);
}

/// This is small enough for tools that slow a GPU down.
TEST_P(Protocol, Smoke) { sweep({.ranks = 2, .tokens = 50, .hidden = 1500, .experts = 6}, 2, 16000, 8); }

INSTANTIATE_TEST_SUITE_P(, Protocol, testing::ValuesIn(all_platforms()), platform_name);

}  // namespace
}  // namespace ferry::test
