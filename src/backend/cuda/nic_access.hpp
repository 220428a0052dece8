// GPUDirect RDMA: what it takes for a NIC to read and write a window.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "bootstrap/descriptor.hpp"

namespace ferry {

std::string pci_address_of(int device);

class NicAccess {
 public:
  explicit NicAccess(int device);

  /// Empty if this GPU and its driver allow it.
  const std::string& unavailable_reason() const { return unavailable_reason_; }
  /// A dmabuf, where the driver gives one. Without it the provider needs the peer-memory module.
  Descriptor export_range(std::byte* base, std::int64_t bytes) const;
  /// A completion says that a NIC's writes were sent to the GPU, not that a running kernel can see them.
  /// After this call any kernel of the node can. It waits for those writes alone, and for no kernel.
  void flush() const;

 private:
  int device_;
  bool ordered_;  ///< Whether the hardware makes the flush needless.
  std::string unavailable_reason_;
};

}  // namespace ferry
