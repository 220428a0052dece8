#include "backend/cpu/output_cache.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "common/window_layout.hpp"

namespace ferry {
namespace {

constexpr int64_t kHugePage = 2 << 20;
/// Enough for the outputs of two dispatches and two combines.
constexpr size_t kMaxIdle = 4;

}  // namespace

Buffer map_private_memory(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return {memory, [bytes](void* mapped) { munmap(mapped, bytes); }};
}

Buffer OutputCache::allocate(int64_t bytes) {
  if (bytes < kHugePage) {
    static constexpr std::align_val_t kAlignment{kLineBytes};
    return {operator new(bytes, kAlignment), [](void* memory) { operator delete(memory, kAlignment); }};
  }
  const Block block = take(bytes);
  return {block.memory.get(), [block, cache = weak_from_this()](void* /*memory*/) {
            if (const auto alive = cache.lock()) alive->keep(block);
          }};
}

OutputCache::Block OutputCache::take(int64_t bytes) {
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

void OutputCache::keep(Block block) {
  madvise(block.memory.get(), block.bytes, MADV_FREE);
  const std::scoped_lock lock(mutex_);
  if (idle_.size() == kMaxIdle) idle_.erase(idle_.begin());
  idle_.push_back(std::move(block));
}

}  // namespace ferry
