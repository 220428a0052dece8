// Jobs fork, above all for their data loaders. The child has copies of a rank's objects and none of its
// threads, and shares its windows and sockets.
#pragma once

#include <cstdint>

#include "bootstrap/descriptor.hpp"

namespace ferry {

/// Remembers the process that made it, and needs no system call to tell.
class ForkGuard {
 public:
  ForkGuard();
  /// Whether this is a forked child's copy.
  bool inherited() const;

 private:
  std::uint64_t generation_;
};

/// While it lives, a forked child's copy of the descriptor is closed, and so does not outlive this process.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(const Descriptor& descriptor);
  ClosedInChildren(const ClosedInChildren&) = delete;
  ~ClosedInChildren();

 private:
  int number_;
};

}  // namespace ferry
