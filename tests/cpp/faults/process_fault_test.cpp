// Ranks that are processes, one of which is killed or stopped at a random point. FERRY_TEST_FAULT_RUNS sets
// the runs, which the shards share.
#include "common/text.hpp"
#include "support/processes.hpp"

namespace ferry::test {
namespace {

constexpr double kFaultTimeout = 1.5;

class FaultRun {
 public:
  explicit FaultRun(unsigned seed) : seed_(seed), random_(seed * 7919 + 1) {}

  void run() {
    SCOPED_TRACE(concat("run ", seed_, ": rank ", victim_, kills_ ? " is killed" : " is stopped",
                        ", in nodes of ", platform_.ranks_per_node, automatic_ ? ", automatically" : ""));
    processes_.start(platform_, [&](Rank& rank) { work(rank); });
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 60000));
    processes_.signal(victim_, kills_ ? SIGKILL : SIGSTOP);
    EXPECT_TRUE(eventually([&] { return shared_->recovered == kFaultRanks - 1; }));
    processes_.signal(victim_, SIGCONT);
    processes_.join(kills_ ? victim_ : -1);
  }

 private:
  void work(Rank& rank) {
    Config config = Scenario::config(bounds_, window_tokens_);
    config.timeout_seconds = kFaultTimeout;
    config.auto_exclude = automatic_;
    // The scenarios are made beforehand, so that most of a rank's time is spent within calls.
    std::vector<Scenario> scenarios;
    scenarios.reserve(4);
    for (unsigned i = 0; i < 4; ++i) scenarios.emplace_back(50000 + seed_ * 4 + i, bounds_);
    rank.barrier();
    Exchange exchange = rank.connect(config, seed_);
    exchange.set_step(0);
    ++shared_->running;
    const auto calls = [&] {
      for (int trip = 0; trip < 100'000; ++trip) scenarios[trip % scenarios.size()].run(rank, exchange);
    };
    EXPECT_THAT(calls, blames(victim_)) << "on rank " << rank.index();

    if (rank.index() == victim_) {
      ++shared_->returning;
    } else {
      if (!automatic_) exchange.exclude({victim_});
      EXPECT_THAT(exchange.excluded(), testing::ElementsAre(victim_));
      // A stopped rank goes on with its call while these run.
      ++shared_->recovered;
      run_scenarios(rank, exchange, bounds_, {victim_}, 60000 + seed_ * 8, 8);
      if (kills_) return;
      EXPECT_TRUE(eventually([&] { return shared_->returning == 1; }));
    }
    exchange.include({victim_});
    run_scenarios(rank, exchange, bounds_, {}, 70000 + seed_ * 2, 2);
  }

  const unsigned seed_;
  std::mt19937 random_;
  const bool kills_ = seed_ % 2 == 0;
  const Platform platform_ = seed_ / 2 % 2 == 0
                                 ? Platform{}
                                 : Platform{Backend::kCpu, Net::kTcp, 1 + static_cast<int>(random_() % 3)};
  const int victim_ = static_cast<int>(random_() % kFaultRanks);
  const bool automatic_ = random_() % 2 == 0;
  const int window_tokens_ = random_() % 2 == 0 ? 2 : 100;
  const Bounds bounds_{.ranks = kFaultRanks, .tokens = 60};
  Processes processes_;
  const std::shared_ptr<SharedState> shared_ = processes_.shared;
};

using ProcessFaults = testing::TestWithParam<int>;

TEST_P(ProcessFaults, SurvivorsNameTheRankAndCarryOn) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer does not follow a fork into threads";
  for (int seed = GetParam(); seed < count_from("FERRY_TEST_FAULT_RUNS", 8) && !HasFailure(); seed += 4) {
    FaultRun(seed).run();
  }
}

INSTANTIATE_TEST_SUITE_P(, ProcessFaults, testing::Range(0, 4));

}  // namespace
}  // namespace ferry::test
