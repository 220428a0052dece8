// Protects a rank from its forked children, such as data loaders. A child has copies of the rank's objects
// but none of its threads, and shares its windows and sockets.
#pragma once

#include <cstdint>

#include "bootstrap/descriptor.hpp"

namespace ferry {

/// Remembers which process created it. The check needs no system call.
class ForkGuard {
 public:
  ForkGuard();
  /// Whether this is a forked child's copy.
  bool inherited() const;

 private:
  std::uint64_t generation_;
};

/// While this object lives, the descriptor is closed in every forked child, so it cannot outlive this
/// process.
class ClosedInChildren {
 public:
  explicit ClosedInChildren(const Descriptor& descriptor);
  ClosedInChildren(const ClosedInChildren&) = delete;
  ~ClosedInChildren();

 private:
  int number_;
};

}  // namespace ferry
