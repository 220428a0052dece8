// After a failure the survivors go on from one step. Each step multiplies by a factor of its own, so a token
// that reaches the experts of another step shows it.
#include "common/text.hpp"
#include "support/processes.hpp"
#include "support/small_call.hpp"

namespace ferry::test {
namespace {

/// Each token goes to every rank. Returns the value of all tokens, or -1 if they differ.
class NumberedStep {
 public:
  NumberedStep(const Rank& rank, int tokens, bool split)
      : tokens_(tokens), split_(split), stream_(rank.stream()), x_(size(), 1), out_(size()) {
    for (int entry = 0; entry < tokens * kFaultRanks; ++entry) ids_.push_back(entry % kFaultRanks);
  }

  static Config config(double timeout_seconds) {
    return {.window_bytes = window_bytes_for({kFaultRanks, kFaultRanks, kHidden, kFaultRanks, 64}),
            .timeout_seconds = timeout_seconds};
  }
  static float weight(int64_t step) { return static_cast<float>(step % 1000 + 1); }

  float run(Exchange& exchange) {
    DispatchArgs rows{.x = {x_.data(), tokens_, kHidden, Type::kFloat32},
                      .routing = {ids_.data(), Routing::Kind::kInt64, kFaultRanks, kFaultRanks},
                      .stream = stream_};
    if (split_) rows.capacity = tokens_ * kFaultRanks;
    const Dispatched got = split_ ? exchange.receive(exchange.send(rows)) : exchange.dispatch(rows);
    const std::vector<float> weights(got.rows, weight(exchange.step()));
    const CombineArgs sums{.y = {got.x.get(), got.rows, kHidden, Type::kFloat32},
                           .route = got.route,
                           .out = out_.data(),
                           .weights = weights.data(),
                           .rank_partials = split_};
    split_ ? exchange.receive(exchange.send(sums)) : exchange.combine(sums);
    exchange.synchronize();
    return std::ranges::count(out_, out_[0]) == std::ssize(out_) ? out_[0] : -1;
  }

 private:
  static constexpr int kHidden = 64;
  size_t size() const { return static_cast<size_t>(tokens_) * kHidden; }

  const int tokens_;
  const bool split_;
  Stream stream_;
  std::vector<float> x_;
  std::vector<float> out_;
  std::vector<int64_t> ids_;
};

/// A seed chooses the nodes, the calls, the victim, its fault and the moment.
class StepRun {
 public:
  explicit StepRun(unsigned seed) : seed_(seed), random_(seed * 104729 + 7) {}

  void run() {
    SCOPED_TRACE(concat("run ", seed_, ": fault ", static_cast<int>(fault_), " for rank ", victim_,
                        ", in nodes of ", platform_.ranks_per_node));
    SharedState& shared = *processes_.shared;
    processes_.start(platform_, [&](Rank& rank) { work(rank); });
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 30000));
    if (fault_ == Fault::kAllStopped) {
      for (int rank = 0; rank < kFaultRanks; ++rank) processes_.signal(rank, SIGSTOP);
      std::this_thread::sleep_for(std::chrono::duration<double>(2 * kTimeout));
      for (int rank = 0; rank < kFaultRanks; ++rank) {
        processes_.signal((victim_ + rank) % kFaultRanks, SIGCONT);
      }
    } else {
      processes_.signal(victim_, fault_ == Fault::kKilled ? SIGKILL : SIGSTOP);
      EXPECT_TRUE(eventually([&] { return shared.recovered == kFaultRanks - 1; }));
      processes_.signal(victim_, SIGCONT);
    }
    shared.returning = 1;
    processes_.join(fault_ == Fault::kKilled ? victim_ : -1);
  }

 private:
  enum class Fault { kKilled, kStopped, kAllStopped };
  static constexpr double kTimeout = 1.5;

  /// The loop of docs/faults.md.
  void work(Rank& rank) {
    SharedState& shared = *processes_.shared;
    Config config = NumberedStep::config(kTimeout);
    config.auto_exclude = automatic_;
    Exchange exchange = rank.connect(config, seed_);
    NumberedStep step(rank, tokens_, split_);
    exchange.set_step(0);
    ++shared.running;
    int ranks = kFaultRanks;
    while (exchange.step() < (shared.last_step != 0 ? shared.last_step.load() : 10'000'000)) {
      try {
        const float value = step.run(exchange);
        ASSERT_EQ(value, NumberedStep::weight(exchange.step()) * static_cast<float>(ranks))
            << "rank " << rank.index() << ", step " << exchange.step();
        exchange.set_step(exchange.step() + 1);
        // A victim that wakes up may finish a step that the others have left far behind.
        const bool in_step = fault_ == Fault::kAllStopped || rank.index() != victim_;
        int64_t none = 0;
        if (shared.returning != 0 && in_step) {
          shared.last_step.compare_exchange_strong(none, exchange.step() + 20);
        }
      } catch (const PeerError& error) {
        ASSERT_NE(fault_, Fault::kAllStopped) << error.what();
        ASSERT_THAT(error.ranks(), testing::ElementsAre(victim_)) << error.what();
        if (rank.index() == victim_) return;
        exchange.exclude(error.ranks());
        ranks = kFaultRanks - 1;
        ++shared.recovered;
      }
    }
  }

  const unsigned seed_;
  std::mt19937 random_;
  const Fault fault_ = seed_ % 8 >= 6 ? Fault::kAllStopped : static_cast<Fault>(seed_ / 2 % 2);
  const Platform platform_ =
      seed_ % 2 == 0 ? Platform{} : Platform{Backend::kCpu, Net::kTcp, 1 + static_cast<int>(random_() % 3)};
  const int victim_ = static_cast<int>(random_() % kFaultRanks);
  const bool automatic_ = random_() % 2 == 0;
  const bool split_ = random_() % 2 == 0;
  const int tokens_ = random_() % 2 == 0 ? 4 : 200;
  Processes processes_;
};

using RandomFaults = testing::TestWithParam<int>;

TEST_P(RandomFaults, LeaveEveryLaterStepRight) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer does not follow a fork into threads";
  for (int seed = GetParam(); seed < count_from("FERRY_TEST_FAULT_RUNS", 8) && !HasFailure(); seed += 4) {
    StepRun(seed).run();
  }
}

INSTANTIATE_TEST_SUITE_P(, RandomFaults, testing::Range(0, 4));

TEST(Step, IsTheLowestAmongTheSurvivors) {
  run_ranks({}, 3, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config());
    EXPECT_EQ(exchange.step(), 0);
    exchange.set_step(10 - rank.index());
    exchange.exclude({2});
    EXPECT_EQ(exchange.step(), rank.index() < 2 ? 9 : 8);
    rank.barrier();
    // A rank that returns takes the survivors' step, though its own is lower.
    exchange.include({2});
    EXPECT_EQ(exchange.step(), 9);
  });
}

TEST(Step, MustBeSetIfTheSurvivorsFailInDifferentCalls) {
  for (const bool together : {true, false}) {
    run_ranks({}, 3, [&](Rank& rank) {
      Exchange exchange = rank.connect(SmallCall::config(0.5));
      const SmallCall call(rank);
      if (rank.index() == 2) return rank.barrier();
      const auto dispatch = [&] {
        if (together || rank.index() == 0) return exchange.dispatch(call.dispatch());
        return exchange.receive(exchange.send(call.dispatch()));
      };
      EXPECT_THAT(dispatch, blames(2));
      if (together) {
        exchange.exclude({2});
      } else {
        EXPECT_THAT([&] { exchange.exclude({2}); }, throws<Error>("different steps", "ex.step"));
      }
      EXPECT_THAT(exchange.excluded(), testing::ElementsAre(2));
      rank.barrier();
    });
  }
}

TEST(Majority, DoesNotCountRanksThatHaveEndedOrYielded) {
  run_ranks({}, 4, [](Rank& rank) {
    Exchange exchange = rank.connect(SmallCall::config(1));
    if (rank.index() == 0) {
      { const Exchange closed = std::move(exchange); }
      for (int i = 0; i < 2; ++i) rank.barrier();
      return;
    }
    if (rank.index() == 1) exchange.exclude({1});
    rank.barrier();
    if (rank.index() == 3) exchange.exclude({0, 1, 2});
    rank.barrier();
    // Rank 2 was idle and yielded, so it cannot now carry on alone too.
    if (rank.index() == 2) {
      EXPECT_THAT([&] { exchange.exclude({0, 1, 3}); }, blames(2));
    }
  });
}

}  // namespace
}  // namespace ferry::test
