#include "bootstrap/fork_guard.hpp"

#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <vector>

namespace ferry {
namespace {

struct Lineage {
  std::mutex mutex;  ///< Held across a fork, so that the child finds `descriptors` whole.
  std::vector<int> descriptors;
  std::uint64_t generation = 0;  ///< It changes only in a new child, which has one thread.
};

/// Never destroyed, since an exchange may be a static too.
Lineage& lineage() {
  static Lineage* const kLineage = [] {
    static auto* const made = new Lineage;
    pthread_atfork([] { made->mutex.lock(); }, [] { made->mutex.unlock(); },
                   [] {
                     for (const int number : made->descriptors) close(number);
                     made->descriptors.clear();
                     ++made->generation;
                     made->mutex.unlock();
                   });
    return made;
  }();
  return *kLineage;
}

}  // namespace

Birthplace::Birthplace() : generation_(lineage().generation) {}

bool Birthplace::inherited() const { return generation_ != lineage().generation; }

ClosedInChildren::ClosedInChildren(const Descriptor& descriptor) : number_(descriptor.get()) {
  const std::scoped_lock lock(lineage().mutex);
  lineage().descriptors.push_back(number_);
}

ClosedInChildren::~ClosedInChildren() {
  const std::scoped_lock lock(lineage().mutex);
  std::erase(lineage().descriptors, number_);
}

}  // namespace ferry
