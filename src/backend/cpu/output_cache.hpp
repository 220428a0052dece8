// Memory for a CPU rank's outputs. Faulting in fresh pages takes several times as long as filling them, so
// the last few large blocks are kept for reuse. The kernel may take their pages back whenever it needs them.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <new>
#include <vector>

#include "common/window_layout.hpp"
#include "ferry/types.hpp"

namespace ferry {

inline constexpr int64_t kHugePage = 2 << 20;

/// Zeroed, and aligned to a page.
inline Buffer map_private_memory(std::int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

/// A buffer may outlive the cache, and be freed by any thread.
class OutputCache : public std::enable_shared_from_this<OutputCache> {
 public:
  Buffer allocate(std::int64_t bytes) {
    if (bytes < kHugePage) {
      static constexpr std::align_val_t kAlignment{kLineBytes};
      return {operator new(bytes, kAlignment), [](void* memory) { operator delete(memory, kAlignment); }};
    }
    const Block block = take(bytes);
    return {block.memory.get(), [block, cache = weak_from_this()](void* /*memory*/) {
              if (const auto alive = cache.lock()) alive->keep(block);
            }};
  }

 private:
  /// Enough for the outputs of two dispatches and two combines.
  static constexpr size_t kMaxIdle = 4;

  struct Block {
    Buffer memory;
    std::int64_t bytes = 0;
  };

  Block take(std::int64_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::find_if(idle_.rbegin(), idle_.rend(), [&](const Block& block) {
      return block.bytes >= bytes && block.bytes / 2 < bytes;
    });
    if (found != idle_.rend()) {
      Block block = *found;
      idle_.erase(std::next(found).base());
      return block;
    }
    // The spare eighth serves the next batch if it is a little larger, and costs nothing until then.
    const int64_t size = round_up(bytes + bytes / 8, kHugePage);
    const Buffer mapping = map_private_memory(size + kHugePage);
    const auto address = reinterpret_cast<std::intptr_t>(mapping.get());
    std::byte* aligned = static_cast<std::byte*>(mapping.get()) + (round_up(address, kHugePage) - address);
    madvise(aligned, size, MADV_HUGEPAGE);
    return {{mapping, aligned}, size};
  }

  void keep(Block block) {
    madvise(block.memory.get(), block.bytes, MADV_FREE);
    const std::scoped_lock lock(mutex_);
    if (idle_.size() == kMaxIdle) idle_.erase(idle_.begin());
    idle_.push_back(std::move(block));
  }

  std::mutex mutex_;
  std::vector<Block> idle_;  ///< The oldest first.
};

}  // namespace ferry
