// One exchange's NCCL communicator, with the memory that is registered with it.
#pragma once

#include "ferry/group.hpp"
#include "net/plugins/gin/port.hpp"

namespace ferry {

/// Throws unless the NCCL that this process has loaded can serve the plugin's kernels. Returns its version.
std::string check_nccl_version();

/// Destroying it waits for no peer.
class GinCommunicator {
 public:
  explicit GinCommunicator(int device) : device_(device) {}
  GinCommunicator(const GinCommunicator&) = delete;
  ~GinCommunicator();

  // These two are collective, and are called in this order.
  void connect(const Group& group);
  void allocate(const Group& group, int64_t bytes, int channels);

  /// Whether NCCL maps that rank's memory.
  bool maps(int rank) const;
  std::byte* memory() const { return static_cast<std::byte*>(memory_); }
  /// `rank` must be one that it `maps`.
  std::byte* memory_of(int rank) const;
  const void* port() const { return port_on_gpu_; }

 private:
  int device_;
  ncclComm_t communicator_ = nullptr;
  void* memory_ = nullptr;
  GinPort port_{};
  bool has_device_side_ = false;
  void* port_on_gpu_ = nullptr;
};

}  // namespace ferry
