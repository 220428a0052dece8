#include "backend/cuda/nic_access.hpp"

#include <array>

#include "backend/cuda/runtime.hpp"

namespace ferry {

std::string pci_address_of(int device) {
  std::array<char, 32> address{};
  check(cudaDeviceGetPCIBusId(address.data(), address.size(), device), "reading the GPU's PCI address");
  return address.data();
}

NicAccess::NicAccess(int device)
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

Descriptor NicAccess::export_range(std::byte* base, std::int64_t bytes) const {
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

void NicAccess::flush() const {
  if (ordered_) return;
  const DeviceScope scope(device_);
  check(cudaDeviceFlushGPUDirectRDMAWrites(cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                                           cudaFlushGPUDirectRDMAWritesToAllDevices),
        "flushing a NIC's writes");
}

}  // namespace ferry
