// Counts the descriptors of all rails, and raises RLIMIT_NOFILE to fit.
#include "net/plugins/libfabric/descriptor_budget.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <mutex>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry::libfabric {
namespace {

std::mutex mutex;
std::int64_t held_by_all = 0;

}  // namespace

DescriptorBudget::~DescriptorBudget() {
  const std::lock_guard lock(mutex);
  held_by_all -= held_;
}

void DescriptorBudget::add(int descriptors) {
  constexpr rlim_t kMinForOthers = 64;
  const std::lock_guard lock(mutex);
  const auto needed = static_cast<rlim_t>(held_by_all + descriptors);
  if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    // Two peers that connect to each other at once hold two sockets each for a moment. That doubles the need,
    // and as much again is left to the application.
    const rlim_t wanted = std::min(4 * needed + kMinForOthers, limit.rlim_max);
    const rlimit raised{wanted, limit.rlim_max};
    if (limit.rlim_cur < wanted && setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
    if (limit.rlim_cur < needed + kMinForOthers) {
      throw Error(concat("this process needs more than ", needed + kMinForOthers,
                         " file descriptors for its rails, and may have ", limit.rlim_cur,
                         "; raise ulimit -Hn"));
    }
  }
  held_ += descriptors;
  held_by_all += descriptors;
}

}  // namespace ferry::libfabric
