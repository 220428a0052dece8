#include "backend/cuda/device_memory.hpp"

#include <algorithm>
#include <cstring>

#include "backend/cuda/runtime.hpp"
#include "common/portable.hpp"
#include "common/text.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

/// On a stream of its own, so that it waits for nothing that is queued and disturbs no capture.
template <class Queue>
void run_aside(std::string_view action, Queue queue) {
  const RelaxedCapture relaxed;
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> owner(stream, cudaStreamDestroy);
  check(queue(stream), action);
  check(cudaStreamSynchronize(stream), action);
}

void zero(std::byte* memory, int64_t bytes) {
  run_aside("clearing the window",
            [&](cudaStream_t stream) { return cudaMemsetAsync(memory, 0, bytes, stream); });
}

/// A mapping holds its own reference.
struct Allocation {
  Allocation() = default;
  Allocation(const Allocation&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the driver is loaded by now.
  ~Allocation() {
    if (handle != 0) Driver::get().release(handle);
  }
  CUmemGenericAllocationHandle handle = 0;
};

void grant_access(int device, std::byte* memory, int64_t bytes) {
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(Driver::get().set_access(reinterpret_cast<CUdeviceptr>(memory), bytes, &access, 1),
        "enabling peer access");
}

Mapping own(int device, void* base, cudaError_t (*release)(void*)) {
  return {static_cast<std::byte*>(base), [release, device](std::byte* memory) {
            const DeviceScope scope(device);
            const RelaxedCapture relaxed;  // A garbage collector may get here during a capture.
            release(memory);
          }};
}

/// Virtual memory, shared by descriptor within a host or by fabric handle across multi-node NVLink. The
/// driver keeps it alive while any process maps it.
class VirtualMemory final : public WindowMemory {
 public:
  VirtualMemory(int device, bool fabric)
      : device_(device),
        type_(fabric ? CU_MEM_HANDLE_TYPE_FABRIC : CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {}

  bool crosses_hosts() const override { return type_ == CU_MEM_HANDLE_TYPE_FABRIC; }

  void copy(void* to, const void* from, int64_t bytes) override { copy_aside(device_, to, from, bytes); }

  Created create(int64_t bytes) override {
    if (!Driver::get().supports(
            device_, crosses_hosts() ? CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED
                                     : CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      throw Error(concat("its GPU has no ", crosses_hosts() ? "fabric" : "file-descriptor", " handles"));
    }
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = type_;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device_};
    properties.allocFlags.gpuDirectRDMACapable =
        Driver::get().supports(device_, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
    size_t granularity = 0;
    check(Driver::get().granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cuMemGetAllocationGranularity");

    Created created;
    created.handle.bytes = round_up(bytes, static_cast<int64_t>(granularity));
    Allocation allocation;
    check(Driver::get().create(&allocation.handle, created.handle.bytes, &properties, 0),
          concat("allocating a window of ", created.handle.bytes, " bytes"));
    int descriptor = -1;
    static_assert(sizeof(CUmemFabricHandle) <= sizeof created.handle.token);
    void* exported = crosses_hosts() ? static_cast<void*>(created.handle.token.data()) : &descriptor;
    check(Driver::get().export_handle(exported, allocation.handle, type_, 0), "exporting the window");
    created.descriptor = Descriptor(descriptor);
    created.mapping = map(allocation, created.handle);
    zero(created.mapping.get(), created.handle.bytes);
    return created;
  }

  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override {
    auto token = handle.token;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor in place of a pointer.
    void* exported = reinterpret_cast<void*>(std::intptr_t{descriptor.get()});
    if (crosses_hosts()) exported = token.data();
    Allocation allocation;
    check(Driver::get().import_handle(&allocation.handle, exported, type_), "importing it");
    return map(allocation, handle);
  }

  void adopt(const WindowHandle& handle, const Mapping& mapping) override {
    grant_access(device_, mapping.get(), handle.bytes);
  }

 private:
  Mapping map(const Allocation& allocation, const WindowHandle& handle) {
    Mapping mapping = reserve_window_addresses(device_, handle.bytes);
    const auto base = reinterpret_cast<CUdeviceptr>(mapping.get());
    check(Driver::get().map(base, handle.bytes, 0, allocation.handle, 0), "mapping it");
    adopt(handle, mapping);
    return mapping;
  }

  int device_;
  CUmemAllocationHandleType type_;
};

/// Legacy IPC. A peer must not touch it once its owner has freed it.
class IpcMemory final : public WindowMemory {
 public:
  explicit IpcMemory(int device) : device_(device) {}

  void copy(void* to, const void* from, int64_t bytes) override { copy_aside(device_, to, from, bytes); }

  Created create(int64_t bytes) override {
    // A smaller allocation would share its 2 MiB block, and a handle exports the whole block.
    constexpr int64_t kBlockBytes = 2 << 20;
    Created created;
    created.handle.bytes = round_up(bytes, kBlockBytes);
    created.mapping = std::static_pointer_cast<std::byte>(allocate_zeroed(device_, created.handle.bytes));
    cudaIpcMemHandle_t handle;
    static_assert(sizeof handle <= sizeof created.handle.token);
    check(cudaIpcGetMemHandle(&handle, created.mapping.get()), "exporting the window");
    std::memcpy(created.handle.token.data(), &handle, sizeof handle);
    return created;
  }

  Mapping open(const WindowHandle& handle, const Descriptor& /*descriptor*/) override {
    cudaIpcMemHandle_t token;
    std::memcpy(&token, handle.token.data(), sizeof token);
    void* base = nullptr;
    check(cudaIpcOpenMemHandle(&base, token, cudaIpcMemLazyEnablePeerAccess), "opening its IPC handle");
    return own(device_, base, cudaIpcCloseMemHandle);
  }

  void adopt(const WindowHandle& /*handle*/, const Mapping& mapping) override {
    cudaPointerAttributes owner{};
    check(cudaPointerGetAttributes(&owner, mapping.get()), "finding its GPU");
    if (owner.device == device_) return;
    const cudaError_t code = cudaDeviceEnablePeerAccess(owner.device, 0);
    if (code != cudaErrorPeerAccessAlreadyEnabled) check(code, "enabling peer access");
    cudaGetLastError();
  }

 private:
  int device_;
};

}  // namespace

void copy_aside(int device, void* to, const void* from, int64_t bytes) {
  const DeviceScope scope(device);
  run_aside("copying to or from the window",
            [&](cudaStream_t stream) { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream); });
}

Mapping reserve_window_addresses(int device, int64_t bytes) {
  CUdeviceptr base = 0;
  check(Driver::get().reserve(&base, bytes, 0, 0, 0), "reserving addresses");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's pointers are integers.
  return {reinterpret_cast<std::byte*>(base), [base, bytes, device](std::byte*) {
            const DeviceScope scope(device);
            Driver::get().unmap(base, bytes);
            Driver::get().free_address(base, bytes);
          }};
}

void relocate_window(int device, const Mapping& from, const Mapping& to, int64_t bytes) {
  const auto base = reinterpret_cast<CUdeviceptr>(to.get());
  Driver::get().unmap(base, bytes);  // It fails if they are unmapped already.
  if (from == nullptr) return;
  Allocation allocation;
  check(Driver::get().retain(&allocation.handle, from.get()), "moving a window");
  check(Driver::get().map(base, bytes, 0, allocation.handle, 0), "moving a window");
  grant_access(device, to.get(), bytes);
}

int64_t shrink_windows(int device, const std::vector<Device::Range>& windows,
                       const std::vector<Device::Range>& kept) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  size_t granularity = 0;
  check(Driver::get().granularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
        "cuMemGetAllocationGranularity");
  const auto page_bytes = static_cast<int64_t>(granularity);
  int64_t held = 0;
  const auto create = [&](Allocation& page) {
    check(Driver::get().create(&page.handle, granularity, &properties, 0), "allocating a page");
    held += page_bytes;
  };

  Allocation shared;
  create(shared);
  for (const Device::Range& window : windows) {
    Driver::get().unmap(reinterpret_cast<CUdeviceptr>(window.begin), window.bytes);
    for (std::byte* page = window.begin; page < window.begin + window.bytes; page += page_bytes) {
      Allocation own;
      const auto overlaps = [&](const Device::Range& range) {
        return page < range.begin + range.bytes && range.begin < page + page_bytes;
      };
      if (std::ranges::any_of(kept, overlaps)) create(own);
      check(Driver::get().map(reinterpret_cast<CUdeviceptr>(page), granularity, 0,
                              own.handle != 0 ? own.handle : shared.handle, 0),
            "mapping a page");
    }
    grant_access(device, window.begin, window.bytes);
  }
  for (const Device::Range& range : kept) zero(range.begin, range.bytes);
  return held;
}

Buffer allocate_zeroed(int device, int64_t bytes) {
  void* base = nullptr;
  check(cudaMalloc(&base, bytes), concat("allocating ", bytes, " bytes for a window"));
  const Mapping memory = own(device, base, cudaFree);
  zero(memory.get(), bytes);
  return memory;
}

Buffer pin_host_memory(int device, int64_t bytes) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        concat("pinning ", bytes, " bytes of host memory"));
  std::memset(memory, 0, bytes);
  return own(device, memory, cudaFreeHost);
}

std::unique_ptr<WindowMemory> make_device_memory(CudaWindow kind, int device) {
  if (kind == CudaWindow::kIpc) return std::make_unique<IpcMemory>(device);
  return std::make_unique<VirtualMemory>(device, kind == CudaWindow::kFabric);
}

}  // namespace ferry
