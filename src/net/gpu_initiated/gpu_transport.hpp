// The interface of a GPU-initiated transport, such as NVSHMEM or NCCL's GIN. A plugin supplies memory that
// its network can reach, and a copy of the kernels that is linked with its device code. That code is the four
// operations of kernels/internode/gpu_endpoint.hpp.
//
// Methods throw `Error`, and collective ones do so on all ranks. `Plugin::kVersion` covers this file too.
#pragma once

#include "backend/device.hpp"
#include "ferry/error.hpp"
#include "net/transport.hpp"

namespace ferry {

class GpuTransport {
 public:
  /// The memory of one exchange. It and the port last as long as any copy of any mapping, and releasing them
  /// waits for no peer.
  struct SymmetricHeap {
    /// Indexed by rank in the group. It is set for this rank, and for each rank that it `maps`.
    std::vector<Mapping> mappings;
    const void* port = nullptr;  ///< See `Network::port`.
    bool await_readers = false;  ///< See `Node::await_readers`.
  };

  virtual ~GpuTransport() = default;

  /// Whether that rank's memory can serve this rank's warps as a window.
  virtual bool maps(int rank) const = 0;
  /// Collective. Call it once, with the same arguments on all ranks. The memory and the signals start at
  /// zero.
  virtual SymmetricHeap allocate(const Group& group, int64_t bytes, int channels) = 0;
  virtual void launch(const Device::Launch& launch) = 0;
  /// Returns a text such as "NVSHMEM 3.4.5, IBGDA".
  virtual std::string describe() const = 0;
};

/// A provider that has a GPU-initiated transport in place of rails.
class GpuTransportProvider final : public Provider {
 public:
  using Open = std::function<std::shared_ptr<GpuTransport>(const Group&)>;

  GpuTransportProvider(std::string name, std::vector<Nic> nics, Open open)
      : Provider(std::move(name), std::move(nics)), open_(std::move(open)) {}

  std::unique_ptr<Rail> open(const Nic& /*nic*/, const Region& /*region*/, int /*max_arrivals*/) override {
    throw Error(name() + " has no rails, because kernels post its writes; call open_gpu_transport");
  }
  bool posts_from_kernels() const override { return true; }
  std::shared_ptr<GpuTransport> open_gpu_transport(const Group& group) override { return open_(group); }

 private:
  Open open_;
};

}  // namespace ferry
