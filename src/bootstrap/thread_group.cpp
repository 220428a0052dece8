// `thread_groups`, a process group for ranks that are threads of one process.
#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>

#include "common/text.hpp"
#include "ferry/error.hpp"
#include "ferry/group.hpp"

namespace ferry {
namespace {

class Rendezvous {
 public:
  Rendezvous(int size, double timeout_seconds) : timeout_(timeout_seconds), next_round_(size) {}

  std::vector<std::string> all_gather(int rank, const std::string& mine) {
    const auto size = static_cast<int>(next_round_.size());
    std::unique_lock lock(mutex_);
    const std::int64_t number = next_round_[rank]++;
    Round& round = rounds_[number];
    round.parts[rank] = mine;
    if (std::ssize(round.parts) == size) complete_.notify_all();
    complete_.wait_for(lock, timeout_, [&] { return std::ssize(round.parts) == size; });

    std::vector<std::string> all;
    std::vector<int> missing;
    for (int other = 0; other < size; ++other) {
      round.parts.contains(other) ? all.push_back(round.parts[other]) : missing.push_back(other);
    }
    if (++round.left == size) rounds_.erase(number);
    if (!missing.empty()) {
      throw PeerError(concat(name_ranks(missing), " did not reach set-up within ", timeout_.count(),
                             " s; every thread of the group must construct the exchange"),
                      missing);
    }
    return all;
  }

 private:
  struct Round {
    std::map<int, std::string> parts;
    int left = 0;
  };

  const std::chrono::duration<double> timeout_;
  std::mutex mutex_;
  std::condition_variable complete_;
  std::vector<std::int64_t> next_round_;
  std::map<std::int64_t, Round> rounds_;
};

}  // namespace

std::vector<Group> thread_groups(int size, double timeout_seconds) {
  require_range("size", size, 1, kMaxRanks);
  require_timeout("timeout_seconds", timeout_seconds);
  const auto rendezvous = std::make_shared<Rendezvous>(size, timeout_seconds);
  std::vector<Group> groups(size);
  for (int rank = 0; rank < size; ++rank) {
    groups[rank] = {rank, size, [rendezvous, rank](const std::string& mine) {
                      return rendezvous->all_gather(rank, mine);
                    }};
  }
  return groups;
}

}  // namespace ferry
