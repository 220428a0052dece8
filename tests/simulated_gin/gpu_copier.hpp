// Reads and writes GPU memory from the host while kernels run, as a NIC would.
#pragma once

#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <stdexcept>

#include "common/text.hpp"

namespace ferry::simulated_gin {

/// It copies in a CUDA context of its own. In the application's, a copy could queue behind the kernel that
/// waits for it, or for a lock that `cudaFree` holds. NCCL allocates with `cuMemCreate`, so every context on
/// the GPU sees its memory.
class GpuCopier {
 public:
  static constexpr size_t kMaxBytes = 128 << 10;

  /// The first call chooses the current GPU. It is never destroyed, as NCCL's threads may outlive `main`.
  static GpuCopier& of_this_process() {
    static auto* copier = new GpuCopier;
    return *copier;
  }

  void read(void* host, const void* gpu, size_t bytes) {
    const std::lock_guard lock(mutex_);
    copy(pinned_, gpu, bytes);
    std::memcpy(host, pinned_, bytes);
  }

  void write(void* gpu, const void* host, size_t bytes) {
    const std::lock_guard lock(mutex_);
    std::memcpy(pinned_, host, bytes);
    copy(gpu, pinned_, bytes);
  }

 private:
  GpuCopier() {
    constexpr unsigned kYieldWhileWaiting = 2;
    constexpr unsigned kNonBlocking = 1;
    int device = 0;
    call("cuCtxGetDevice", &device);
    call("cuCtxCreate_v2", &context_, kYieldWhileWaiting, device);
    call("cuStreamCreate", &stream_, kNonBlocking);
    call("cuMemAllocHost_v2", &pinned_, kMaxBytes);
    call("cuCtxPopCurrent_v2", &context_);
  }

  /// Only NCCL's progress threads get here, and they make no CUDA calls of their own.
  void copy(void* to, const void* from, size_t bytes) {
    thread_local bool is_set_up = false;
    if (!is_set_up) {
      int relaxed = 2;  // Or a graph capture in another thread would forbid the wait.
      call("cuThreadExchangeStreamCaptureMode", &relaxed);
      call("cuCtxSetCurrent", context_);
      is_set_up = true;
    }
    call("cuMemcpyAsync", to, from, bytes, stream_);
    call("cuStreamSynchronize", stream_);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    void* function = driver_ == nullptr ? nullptr : dlsym(driver_, name);
    if (function == nullptr) throw std::runtime_error(concat("CUDA's driver has no ", name));
    if (const int code = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...); code != 0) {
      throw std::runtime_error(concat(name, " failed with CUDA error ", code));
    }
  }

  void* driver_ = dlopen("libcuda.so.1", RTLD_NOW);
  void* context_ = nullptr;
  void* stream_ = nullptr;
  void* pinned_ = nullptr;
  std::mutex mutex_;
};

}  // namespace ferry::simulated_gin
