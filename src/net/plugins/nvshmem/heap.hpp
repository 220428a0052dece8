// Ferry's blocks of NVSHMEM's symmetric heap.
//
// Freeing a block is collective, but closing an exchange must wait for no peer, and a tensor from its pool
// may outlive it. So a rank only drops its reference to a block, and the next allocation frees the blocks
// that all ranks have dropped.
#pragma once

#include <nvshmem_host.h>

#include <algorithm>
#include <vector>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "bootstrap/windows.hpp"
#include "net/plugins/nvshmem/port.hpp"

namespace ferry {

inline constexpr int64_t kBlockAlignment = 4096;

inline void* allocate_symmetric(int64_t bytes) {
  void* memory = nvshmem_align(kBlockAlignment, bytes);
  if (memory != nullptr) return memory;
  throw Error(concat("NVSHMEM's heap has no room for ", bytes,
                     " bytes; raise NVSHMEM_SYMMETRIC_SIZE, or lower max_tokens or direct_bytes"));
}

inline bool shared_by_legacy_ipc(void* memory) {
  const PFN_cuPointerGetAttribute_v4000 get_attribute = Driver::find("cuPointerGetAttribute");
  int legacy = 0;
  check(get_attribute(&legacy, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                      reinterpret_cast<CUdeviceptr>(memory)),
        "inspecting NVSHMEM's heap");
  return legacy != 0;
}

class NvshmemHeap {
 public:
  /// Collective over all PEs. `device` must be the current GPU.
  NvshmemHeap(const Group& group, int device) {
    agree(group, [&] {
      probe_ = allocate_symmetric(kBlockAlignment);
      cudaPointerAttributes where{};
      check(cudaPointerGetAttributes(&where, probe_), "inspecting NVSHMEM's heap");
      on_gpu_ = where.type == cudaMemoryTypeDevice;
      if (on_gpu_ && where.device != device) {
        throw Error(concat("device is \"cuda:", device,
                           "\", but the application initialised NVSHMEM on cuda:", where.device,
                           "; use that GPU, or another transport"));
      }
      fixed_ = !on_gpu_ || shared_by_legacy_ipc(probe_);
    });
  }

  /// Whether a PE's blocks can serve as a window.
  bool maps(int pe) const { return on_gpu_ && nvshmem_ptr(probe_, pe) != nullptr; }
  /// Whether the heap is one allocation of `NVSHMEM_SYMMETRIC_SIZE`, which peers can map only while its owner
  /// lives.
  bool fixed() const { return fixed_; }

  /// Collective, with the same size on all ranks. The memory is zeroed.
  Mapping allocate(const Group& group, int64_t bytes) {
    reclaim(group);
    agree(group, [&] { check_room(bytes); });
    Mapping mapping;
    agree(group, [&] {
      mapping = Mapping(static_cast<std::byte*>(allocate_symmetric(bytes)), [](std::byte* /*memory*/) {});
      blocks_.push_back({mapping.get(), bytes, mapping});
      freed_bytes_ = std::max<int64_t>(0, freed_bytes_ - bytes);
      check(cudaMemsetAsync(mapping.get(), 0, bytes, cudaStreamPerThread), "clearing the window");
      check(cudaStreamSynchronize(cudaStreamPerThread), "clearing the window");
    });
    return mapping;
  }

 private:
  struct Block {
    void* memory;
    int64_t bytes;
    std::weak_ptr<std::byte> users;
  };

  void reclaim(const Group& group) {
    const std::vector<std::string> uses = agree_on_bytes(group, [&] {
      std::string used;
      for (const Block& block : blocks_) used += block.users.expired() ? '0' : '1';
      return used;
    });
    std::vector<Block> kept;
    std::vector<Block> unused;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const bool used =
          std::ranges::any_of(uses, [&](const std::string& theirs) { return theirs.at(i) != '0'; });
      (used ? kept : unused).push_back(blocks_[i]);
    }
    if (unused.empty()) return;
    // Work on a dropped tensor may still be queued, and a last credit may be in flight. Either would
    // corrupt the block's next owner.
    agree(group, [&] {
      check(cudaDeviceSynchronize(), "work on the GPU");
      quiet_nvshmem_kernels();
    });
    blocks_ = std::move(kept);
    for (const Block& block : unused) {
      nvshmem_free(block.memory);
      freed_bytes_ += block.bytes;
    }
  }

  /// If the heap failed to grow on some ranks alone, the others would wait for them inside NVSHMEM.
  void check_room(int64_t bytes) const {
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
    if (fixed_ || bytes <= static_cast<int64_t>(free) + freed_bytes_) return;
    throw Error(concat("NVSHMEM needs the largest window's ", bytes, " bytes on every rank, and the GPU has ",
                       free, " free; free GPU memory, or lower max_tokens or direct_bytes"));
  }

  void* probe_ = nullptr;
  bool on_gpu_ = false;
  bool fixed_ = false;
  std::vector<Block> blocks_;  ///< They are in the same order on all ranks.
  int64_t freed_bytes_ = 0;    ///< Freed memory that the heap has kept for reuse.
};

}  // namespace ferry
