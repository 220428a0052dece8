// Long runs of mixed calls. FERRY_TEST_CALLS sets how many.
#include <malloc.h>

#include <thread>

#include "support/faults.hpp"

// Every sanitizer has this, but GCC ships no header for it.
extern "C" size_t __sanitizer_get_current_allocated_bytes();  // NOLINT(bugprone-reserved-identifier)

namespace ferry::test {
namespace {

using Soak = BackendTest;

constexpr int kCallsPerTrip = 3;

/// A sanitizer replaces malloc. glibc's heap then counts nothing, and threads that ask it race to set it up.
size_t heap_in_use() {
  if constexpr (kSanitized) {
    return __sanitizer_get_current_allocated_bytes();
  } else {
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  }
}

TEST_P(Soak, MixedCallsWithDelaysAreExactInFlatMemory) {
  const Bounds bounds{.ranks = 4, .tokens = 24, .hidden = 48, .experts = 12, .topk = 4};
  const int trips = count_from("FERRY_TEST_CALLS", 600) / kCallsPerTrip + 1;
  run(bounds.ranks, [&](Rank& rank) {
    Exchange exchange = rank.connect(Scenario::config(bounds, 16), 1);
    std::minstd_rand random(rank.index() + 1);
    const auto heap_at_rest = [&] {
      rank.barrier();
      const size_t heap = heap_in_use();
      rank.barrier();
      return static_cast<std::int64_t>(heap) + exchange.window_bytes();
    };
    std::int64_t warm = 0;
    for (int trip = 0; trip < trips && !HasFailure(); ++trip) {
      if (trip == trips / 4) warm = heap_at_rest();
      if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
      Scenario(30000 + trip, bounds).run(rank, exchange);
    }
    const Stats stats = exchange.stats();
    EXPECT_EQ(stats.dispatches + stats.combines, trips * kCallsPerTrip);
    // In a long run this is a few bytes a call.
    EXPECT_LT(heap_at_rest() - warm, 1 << 20);
  });
}

/// A flag of a staging area keeps 33 bits of the epoch, and a sequence number 39.
TEST_P(Soak, EpochsWrapAround) {
  const Bounds bounds{.ranks = 3, .tokens = 60};
  for (const int bits : {32, 33, 39}) {
    for (const int window_tokens : {2, 100}) {
      run(bounds.ranks, [&](Rank& rank) {
        rank.adjust = [&](Settings& settings) { settings.first_epoch = (std::uint64_t{1} << bits) - 7; };
        Exchange exchange = rank.connect(Scenario::config(bounds, window_tokens), 1);
        run_scenarios(rank, exchange, bounds, {}, 40000 + bits * 10 + window_tokens, 5);
        rank.barrier();
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, Soak,
                         testing::Values(Platform{Backend::kCpu}, Platform{Backend::kCuda},
                                         Platform{Backend::kCpu, Net::kTcp, 2},
                                         Platform{Backend::kCuda, Net::kTcp, 2}),
                         platform_name);

}  // namespace
}  // namespace ferry::test
