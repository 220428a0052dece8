// The `pthread_atfork` handlers that count forks and close descriptors in the child.
#include "bootstrap/fork_guard.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace ferry {
namespace {

struct ForkState {
  std::mutex mutex;  ///< It is held across a fork, so that the child finds `descriptors` consistent.
  std::vector<int> descriptors;
  std::uint64_t generation = 0;  ///< It changes only in a new child, which has one thread.
};

/// The state is never destroyed, because an exchange may be a static object too.
ForkState& fork_state() {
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

}  // namespace

ForkGuard::ForkGuard() : generation_(fork_state().generation) {}

bool ForkGuard::inherited() const { return generation_ != fork_state().generation; }

ClosedInChildren::ClosedInChildren(const Descriptor& descriptor) : number_(descriptor.get()) {
  const std::scoped_lock lock(fork_state().mutex);
  fork_state().descriptors.push_back(number_);
}

ClosedInChildren::~ClosedInChildren() {
  const std::scoped_lock lock(fork_state().mutex);
  std::erase(fork_state().descriptors, number_);
}

}  // namespace ferry
