// Ranks that are processes, one of which is killed or stopped at a random point. FERRY_TEST_FAULT_RUNS sets
// the runs, which the shards share.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>

#include "core/text.hpp"
#include "support/faults.hpp"

namespace ferry::test {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kFaultRanks = 4;
constexpr double kFaultTimeout = 1.5;

template <class Ready>
bool eventually(Ready ready) {
  for (const Clock::time_point end = Clock::now() + 60s; !ready(); std::this_thread::sleep_for(500us)) {
    if (Clock::now() > end) return false;
  }
  return true;
}

/// Memory that the test and its ranks share.
struct Stage {
  struct Post {
    std::atomic<int> gathers;
    std::array<size_t, 2> lengths;
    std::array<std::array<char, 16384>, 2> bytes;
  };

  std::array<Post, kFaultRanks> posts;
  std::atomic<int> running;
  std::atomic<int> recovered;
  std::atomic<int> returning;

  Group group_of(int rank) {
    return {rank, kFaultRanks, [this, rank](const std::string& mine) {
              Post& own = posts[rank];
              const int turn = own.gathers % 2;
              own.lengths[turn] = mine.copy(own.bytes[turn].data(), own.bytes[turn].size());
              const int gathers = ++own.gathers;
              std::vector<std::string> all;
              for (const Post& post : posts) {
                if (!eventually([&] { return post.gathers >= gathers; })) throw Error("a rank left set-up");
                all.emplace_back(post.bytes[turn].data(), post.lengths[turn]);
              }
              return all;
            }};
  }
};

class FaultRun {
 public:
  explicit FaultRun(unsigned seed) : seed_(seed), random_(seed * 7919 + 1) {}

  void run() {
    SCOPED_TRACE(concat("run ", seed_, ": rank ", victim_, kills_ ? " is killed" : " is stopped",
                        ", in nodes of ", rig_.ranks_per_node, automatic_ ? ", automatically" : ""));
    std::array<pid_t, kFaultRanks> children{};
    std::fflush(nullptr);
    for (int rank = 0; rank < kFaultRanks; ++rank) {
      children[rank] = fork();
      ASSERT_GE(children[rank], 0);
      if (children[rank] == 0) be_rank(rank);
    }
    EXPECT_TRUE(eventually([&] { return stage_->running == kFaultRanks; }));
    std::this_thread::sleep_for(std::chrono::microseconds(random_() % 60000));
    kill(children[victim_], kills_ ? SIGKILL : SIGSTOP);
    EXPECT_TRUE(eventually([&] { return stage_->recovered == kFaultRanks - 1; }));
    kill(children[victim_], SIGCONT);

    for (int rank = 0; rank < kFaultRanks; ++rank) {
      int status = 0;
      if (!eventually([&] { return waitpid(children[rank], &status, WNOHANG) != 0; })) {
        ADD_FAILURE() << "rank " << rank << " hangs";
        kill(children[rank], SIGKILL);
        waitpid(children[rank], &status, 0);
      }
      EXPECT_EQ(status, kills_ && rank == victim_ ? SIGKILL : 0) << "rank " << rank;
    }
  }

 private:
  [[noreturn]] void be_rank(int index) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      Rank rank(rig_, stage_->group_of(index));
      work(rank);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << index << " threw: " << error.what();
    }
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  void work(Rank& rank) {
    Config config = Scenario::config(bounds_, window_tokens_);
    config.timeout_seconds = kFaultTimeout;
    config.auto_exclude = automatic_;
    // Made beforehand, so that most of a rank's time is spent within calls.
    std::vector<Scenario> scenarios;
    for (unsigned i = 0; i < 4; ++i) scenarios.emplace_back(50000 + seed_ * 4 + i, bounds_);
    rank.barrier();
    Exchange exchange = rank.connect(config, seed_);
    ++stage_->running;
    const auto calls = [&] {
      for (int trip = 0; trip < 100'000; ++trip) scenarios[trip % scenarios.size()].run(rank, exchange);
    };
    EXPECT_THAT(calls, blames(victim_)) << "on rank " << rank.index();

    if (rank.index() == victim_) {
      ++stage_->returning;
    } else {
      if (!automatic_) exchange.exclude({victim_});
      EXPECT_THAT(exchange.excluded(), testing::ElementsAre(victim_));
      // A stopped rank goes on with its call while these run.
      ++stage_->recovered;
      run_scenarios(rank, exchange, bounds_, {victim_}, 60000 + seed_ * 8, 8);
      if (kills_) return;
      EXPECT_TRUE(eventually([&] { return stage_->returning == 1; }));
    }
    exchange.include({victim_});
    run_scenarios(rank, exchange, bounds_, {}, 70000 + seed_ * 2, 2);
  }

  static std::shared_ptr<Stage> share_stage() {
    void* memory = mmap(nullptr, sizeof(Stage), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return {static_cast<Stage*>(memory), [](Stage* stage) { munmap(stage, sizeof(Stage)); }};
  }

  const unsigned seed_;
  std::mt19937 random_;
  const bool kills_ = seed_ % 2 == 0;
  const Rig rig_ =
      seed_ / 2 % 2 == 0 ? Rig{} : Rig{Backend::kCpu, Net::kTcp, 1 + static_cast<int>(random_() % 3)};
  const int victim_ = static_cast<int>(random_() % kFaultRanks);
  const bool automatic_ = random_() % 2 == 0;
  const int window_tokens_ = random_() % 2 == 0 ? 2 : 100;
  const Bounds bounds_{.ranks = kFaultRanks, .tokens = 60};
  const std::shared_ptr<Stage> stage_ = share_stage();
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
