#include "runtime/direct_pool.hpp"

#include "common/portable.hpp"
#include "common/text.hpp"

namespace ferry {

DirectPool::DirectPool(Mapping window, int64_t offset, int64_t bytes)
    : window_(std::move(window)), begin_(window_.get() + offset), bytes_(bytes) {}

Buffer DirectPool::allocate(int64_t bytes) {
  if (bytes < 0) reject("bytes is ", bytes, "; use 0 or more");
  if (bytes == 0) return {window_, begin_};
  const std::scoped_lock lock(mutex_);
  int64_t offset = 0;
  int64_t in_use = 0;
  for (const auto& [begin, use] : used_) {
    if (begin - offset >= bytes) break;
    offset = round_up(use.end, kAlignment);
    in_use += use.end - begin;
  }
  if (bytes > bytes_ - offset) {
    reject("the direct pool has no room for ", bytes, " bytes: direct_bytes is ", bytes_, " and ", in_use,
           " are in use; raise direct_bytes, or free earlier buffers");
  }
  Buffer buffer(begin_ + offset, [pool = shared_from_this(), offset](void*) {
    const std::scoped_lock held(pool->mutex_);
    pool->used_.erase(offset);
  });
  used_[offset] = {offset + bytes, buffer};
  return buffer;
}

int64_t DirectPool::offset_of(const void* memory) const {
  return reinterpret_cast<std::intptr_t>(memory) - reinterpret_cast<std::intptr_t>(begin_);
}

bool DirectPool::holds(const void* memory, int64_t bytes) const {
  return bytes_ > 0 && offset_of(memory) >= 0 && offset_of(memory) <= bytes_ - bytes;
}

Buffer DirectPool::pin(const void* memory) {
  const std::scoped_lock lock(mutex_);
  const auto after = used_.upper_bound(offset_of(memory));
  return after == used_.begin() ? nullptr : std::prev(after)->second.buffer.lock();
}

void DirectPool::add_readers(const void* memory, int64_t bytes) {
  const Range range{offset_of(memory), offset_of(memory) + bytes};
  being_read_ = being_read_.end == 0
                    ? range
                    : Range{min(being_read_.begin, range.begin), max(being_read_.end, range.end)};
}

bool DirectPool::may_have_readers(const void* memory, int64_t bytes) const {
  return bytes > 0 && offset_of(memory) < being_read_.end && offset_of(memory) + bytes > being_read_.begin;
}

}  // namespace ferry
