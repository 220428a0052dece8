// Protects a rank from its forked children, such as data loaders. A child has copies of the rank's objects
// but none of its threads, and shares its windows and sockets.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <cstdint>
#include <mutex>
#include <vector>

#include "bootstrap/descriptor.hpp"

namespace ferry {

struct ForkState {
  std::mutex mutex;  ///< It is held across a fork, so that the child finds `descriptors` consistent.
  std::vector<int> descriptors;
  std::uint64_t generation = 0;  ///< It changes only in a new child, which has one thread.
};

/// The state is never destroyed, because an exchange may be a static object too.
inline ForkState& fork_state() {
  static ForkState* const kForkState = [] {
    static auto* const made = new ForkState;
    pthread_atfork([] { made->mutex.lock(); }, [] { made->mutex.unlock(); },
                   [] {
                     for (const int number : made->descriptors) close(number);
                     made->descriptors.clear();
                     ++made->generation;
                     made->mutex.unlock();
                   });
    return made;
  }();
  return *kForkState;
}

/// Remembers which process created it. The check needs no system call.
class ForkGuard {
 public:
  ForkGuard() : generation_(fork_state().generation) {}
  /// Whether this is a forked child's copy.
  bool inherited() const { return generation_ != fork_state().generation; }

 private:
  std::uint64_t generation_;
};

/// While this object lives, the descriptor is closed in every forked child, so it cannot outlive this
/// process.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(const Descriptor& descriptor) : number_(descriptor.get()) {
    const std::scoped_lock lock(fork_state().mutex);
    fork_state().descriptors.push_back(number_);
  }

  ClosedInChildren(const ClosedInChildren&) = delete;
  ~ClosedInChildren() {
    const std::scoped_lock lock(fork_state().mutex);
    std::erase(fork_state().descriptors, number_);
  }

 private:
  int number_;
};

}  // namespace ferry
