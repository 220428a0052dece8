// Makes room for the file descriptors that libfabric will open. It connects at the first write, and if it
// runs out of descriptors there, it only returns FI_EAGAIN for ever.
#pragma once

#include <cstdint>

namespace ferry::libfabric {

/// One rail's share of the process's descriptors.
class DescriptorBudget {
 public:
  DescriptorBudget() = default;
  DescriptorBudget(const DescriptorBudget&) = delete;
  ~DescriptorBudget();

  /// Raises the soft limit if all rails together come near it. Throws an `Error` if the hard one is too low.
  void add(int descriptors);

 private:
  std::int64_t held_ = 0;
};

}  // namespace ferry::libfabric
