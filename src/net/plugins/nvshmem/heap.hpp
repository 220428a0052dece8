// Ferry's blocks of NVSHMEM's symmetric heap.
//
// Freeing a block is collective, but closing an exchange must wait for no peer, and a tensor from its pool
// may outlive it. So a rank only drops its reference to a block, and the next allocation frees the blocks
// that all ranks have dropped.
#pragma once

#include <vector>

#include "bootstrap/windows.hpp"

namespace ferry {

class NvshmemHeap {
 public:
  /// Collective over all PEs. `device` must be the current GPU.
  NvshmemHeap(const Group& group, int device);

  /// Whether a PE's blocks can serve as a window.
  bool maps(int pe) const;
  /// Whether the heap is one allocation of `NVSHMEM_SYMMETRIC_SIZE`, which peers can map only while its owner
  /// lives.
  bool fixed() const { return fixed_; }

  /// Collective, with the same size on all ranks. The memory is zeroed.
  Mapping allocate(const Group& group, int64_t bytes);

 private:
  struct Block {
    void* memory;
    int64_t bytes;
    std::weak_ptr<std::byte> users;
  };

  void reclaim(const Group& group);
  void check_room(int64_t bytes) const;

  void* probe_ = nullptr;
  bool on_gpu_ = false;
  bool fixed_ = false;
  std::vector<Block> blocks_;  ///< They are in the same order on all ranks.
  int64_t freed_bytes_ = 0;    ///< Freed memory that the heap has kept for reuse.
};

}  // namespace ferry
