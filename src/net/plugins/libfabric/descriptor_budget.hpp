// Makes room for the file descriptors that libfabric will open. It connects at the first write, and if it
// runs out of descriptors there, it only returns FI_EAGAIN for ever.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <cstdint>
#include <mutex>

#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry::libfabric {

/// One rail's share of the process's descriptors.
class DescriptorBudget {
 public:
  DescriptorBudget() = default;
  DescriptorBudget(const DescriptorBudget&) = delete;
  ~DescriptorBudget() {
    const std::lock_guard lock(mutex_);
    held_by_all_ -= held_;
  }

  /// Raises the soft limit if all rails together come near it. Throws an `Error` if the hard one is too low.
  void add(int descriptors) {
    constexpr rlim_t kMinForOthers = 64;
    const std::lock_guard lock(mutex_);
    const auto needed = static_cast<rlim_t>(held_by_all_ + descriptors);
    if (rlimit limit{}; getrlimit(RLIMIT_NOFILE, &limit) == 0) {
      // Two peers that connect to each other at once hold two sockets each for a moment. That doubles the
      // need, and as much again is left to the application.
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
    held_by_all_ += descriptors;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::int64_t held_by_all_ = 0;
  std::int64_t held_ = 0;
};

}  // namespace ferry::libfabric
