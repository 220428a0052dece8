// Allocates blocks collectively, and frees those that no rank uses any more.
#include "net/plugins/nvshmem/heap.hpp"

#include <nvshmem_host.h>

#include <algorithm>

#include "backend/cuda/runtime.hpp"
#include "bootstrap/agree.hpp"
#include "net/plugins/nvshmem/port.hpp"

namespace ferry {
namespace {

constexpr int64_t kBlockAlignment = 4096;

void* allocate_symmetric(int64_t bytes) {
  void* memory = nvshmem_align(kBlockAlignment, bytes);
  if (memory != nullptr) return memory;
  throw Error(concat("NVSHMEM's heap has no room for ", bytes,
                     " bytes; raise NVSHMEM_SYMMETRIC_SIZE, or lower max_tokens or direct_bytes"));
}

bool shared_by_legacy_ipc(void* memory) {
  void* entry = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuPointerGetAttribute", &entry, 12000, cudaEnableDefault, nullptr),
        "cuPointerGetAttribute");
  int legacy = 0;
  check(reinterpret_cast<PFN_cuPointerGetAttribute_v4000>(entry)(
            &legacy, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, reinterpret_cast<CUdeviceptr>(memory)),
        "inspecting NVSHMEM's heap");
  return legacy != 0;
}

}  // namespace

NvshmemHeap::NvshmemHeap(const Group& group, int device) {
  agree(group, [&] {
    probe_ = allocate_symmetric(kBlockAlignment);
    cudaPointerAttributes where{};
    check(cudaPointerGetAttributes(&where, probe_), "inspecting NVSHMEM's heap");
    on_gpu_ = where.type == cudaMemoryTypeDevice;
    if (on_gpu_ && where.device != device) {
      throw Error(concat("device is \"cuda:", device, "\", but the application initialised NVSHMEM on cuda:",
                         where.device, "; use that GPU, or another transport"));
    }
    fixed_ = !on_gpu_ || shared_by_legacy_ipc(probe_);
  });
}

bool NvshmemHeap::maps(int pe) const { return on_gpu_ && nvshmem_ptr(probe_, pe) != nullptr; }

Mapping NvshmemHeap::allocate(const Group& group, int64_t bytes) {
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

/// If the heap failed to grow on some ranks alone, the others would wait for them inside NVSHMEM.
void NvshmemHeap::check_room(int64_t bytes) const {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  if (fixed_ || bytes <= static_cast<int64_t>(free) + freed_bytes_) return;
  throw Error(concat("NVSHMEM needs the largest window's ", bytes, " bytes on every rank, and the GPU has ",
                     free, " free; free GPU memory, or lower max_tokens or direct_bytes"));
}

void NvshmemHeap::reclaim(const Group& group) {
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
  // Work on a dropped tensor may still be queued, and a last credit may be in flight. Either would corrupt
  // the block's next owner.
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

}  // namespace ferry
