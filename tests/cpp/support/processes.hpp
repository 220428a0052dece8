// Ranks that are forked processes, so that a test can kill or stop them.
#pragma once

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "support/faults.hpp"

namespace ferry::test {

inline constexpr int kFaultRanks = 4;

template <class Ready>
bool eventually(Ready ready) {
  using namespace std::chrono_literals;
  using Clock = std::chrono::steady_clock;
  for (const Clock::time_point end = Clock::now() + 60s; !ready(); std::this_thread::sleep_for(500us)) {
    if (Clock::now() > end) return false;
  }
  return true;
}

/// Memory that the test and its ranks share.
struct SharedState {
  struct Contribution {
    std::atomic<int> gathers;
    std::array<size_t, 2> lengths;
    std::array<std::array<char, 16384>, 2> bytes;
  };

  std::array<Contribution, kFaultRanks> contributions;
  std::atomic<int> running;
  std::atomic<int> recovered;
  std::atomic<int> returning;
  std::atomic<int64_t> last_step;

  Group group_of(int rank) {
    return {rank, kFaultRanks, [this, rank](const std::string& mine) {
              Contribution& own = contributions[rank];
              const int parity = own.gathers % 2;
              own.lengths[parity] = mine.copy(own.bytes[parity].data(), own.bytes[parity].size());
              const int gathers = ++own.gathers;
              std::vector<std::string> all;
              for (const Contribution& theirs : contributions) {
                if (!eventually([&] { return theirs.gathers >= gathers; })) throw Error("a rank left set-up");
                all.emplace_back(theirs.bytes[parity].data(), theirs.lengths[parity]);
              }
              return all;
            }};
  }
};

class Processes {
 public:
  /// Forks, and waits until each rank has counted itself as `running`.
  void start(Platform platform, const std::function<void(Rank&)>& work) {
    std::fflush(nullptr);
    for (int rank = 0; rank < kFaultRanks; ++rank) {
      children_[rank] = fork();
      ASSERT_GE(children_[rank], 0);
      if (children_[rank] == 0) run_child(platform, rank, work);
    }
    EXPECT_TRUE(eventually([&] { return shared->running == kFaultRanks; }));
  }

  void signal(int rank, int number) const {
    if (children_[rank] > 0) kill(children_[rank], number);
  }

  /// Expects all ranks to pass, except the one that was `killed`. Pass -1 if none was.
  void join(int killed) const {
    for (int rank = 0; rank < kFaultRanks; ++rank) {
      int status = 0;
      if (!eventually([&] { return waitpid(children_[rank], &status, WNOHANG) != 0; })) {
        ADD_FAILURE() << "rank " << rank << " hangs";
        signal(rank, SIGKILL);
        waitpid(children_[rank], &status, 0);
      }
      EXPECT_EQ(status, rank == killed ? SIGKILL : 0) << "rank " << rank;
    }
  }

  const std::shared_ptr<SharedState> shared{
      static_cast<SharedState*>(
          mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)),
      [](SharedState* memory) { munmap(memory, sizeof(SharedState)); }};

 private:
  [[noreturn]] void run_child(Platform platform, int index, const std::function<void(Rank&)>& work) const {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    try {
      Rank rank(platform, shared->group_of(index));
      work(rank);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << index << " threw: " << error.what();
    }
    std::fflush(nullptr);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  std::array<pid_t, kFaultRanks> children_{};
};

}  // namespace ferry::test
