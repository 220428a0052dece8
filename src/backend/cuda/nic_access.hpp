// GPUDirect RDMA: what it takes for a NIC to read and write a window.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/descriptor.hpp"

namespace ferry {

inline std::string pci_address_of(int device) {
  std::array<char, 32> address{};
  check(cudaDeviceGetPCIBusId(address.data(), address.size(), device), "reading the GPU's PCI address");
  return address.data();
}

/// See `Device::network_scope`.
class NetworkScope {
 public:
  explicit NetworkScope(int device) : device_(device) {}

 private:
  DeviceScope device_;
  RelaxedCapture capture_;
};

class NicAccess {
 public:
  explicit NicAccess(int device)
      : device_(device),
        // The rows are read by the node's other GPUs too.
        ordered_(attribute_of(device, cudaDevAttrGPUDirectRDMAWritesOrdering) >=
                 cudaGPUDirectRDMAWritesOrderingAllDevices) {
    const int flushes = attribute_of(device, cudaDevAttrGPUDirectRDMAFlushWritesOptions);
    if (attribute_of(device, cudaDevAttrGPUDirectRDMASupported) == 0) {
      unavailable_reason_ = "the GPU has no GPUDirect RDMA";
    } else if (!ordered_ && (flushes & cudaFlushGPUDirectRDMAWritesOptionHost) == 0) {
      unavailable_reason_ = "the GPU cannot flush a NIC's writes";
    }
  }

  /// Empty if this GPU and its driver allow it.
  const std::string& unavailable_reason() const { return unavailable_reason_; }
  /// A dmabuf, where the driver gives one. Without it the provider needs the peer-memory module.
  Descriptor export_range(std::byte* base, std::int64_t bytes) const {
    const DeviceScope scope(device_);
    const auto address = reinterpret_cast<CUdeviceptr>(base);
    // Virtual memory refuses this flag. It only concerns the CUDA copies that Ferry never makes here.
    const unsigned on = 1;
    Driver::get().set_pointer_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address);
    int number = -1;
    const bool exported = Driver::get().supports(device_, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) &&
                          Driver::get().export_range(&number, address, bytes,
                                                     CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) == CUDA_SUCCESS;
    return Descriptor(exported ? number : -1);
  }

  /// A completion says that a NIC's writes were sent to the GPU, not that a running kernel can see them.
  /// After this call any kernel of the node can. It waits for those writes alone, and for no kernel.
  void flush() const {
    if (ordered_) return;
    const DeviceScope scope(device_);
    check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                             cudaFlushGPUDirectRDMAWritesToAllDevices),
          "flushing a NIC's writes");
  }

 private:
  int device_;
  bool ordered_;  ///< Whether the hardware makes the flush needless.
  std::string unavailable_reason_;
};

}  // namespace ferry
