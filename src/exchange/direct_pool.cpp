#include "exchange/direct_pool.hpp"

#include "core/portable.hpp"
#include "core/text.hpp"

namespace ferry {

DirectPool::DirectPool(Mapping window, int64_t offset, int64_t bytes)
    : window_(std::move(window)), begin_(window_.get() + offset), bytes_(bytes) {}

Buffer DirectPool::allocate(int64_t bytes) {
  if (bytes < 0) reject("bytes is ", bytes, "; use 0 or more");
  if (bytes == 0) return {window_, begin_};
  int64_t offset = 0;
  {
    const std::scoped_lock lock(mutex_);
    int64_t in_use = 0;
    for (const auto& [begin, end] : used_) {
      if (begin - offset >= bytes) break;
      offset = round_up(end, kAlignment);
      in_use += end - begin;
    }
    if (bytes > bytes_ - offset) {
      reject("the direct pool has no room for ", bytes, " bytes: direct_bytes is ", bytes_, " and ", in_use,
             " are in use; raise direct_bytes, or free earlier buffers");
    }
    used_[offset] = offset + bytes;
  }
  return {begin_ + offset, [pool = shared_from_this(), offset](void*) {
            const std::scoped_lock lock(pool->mutex_);
            pool->used_.erase(offset);
          }};
}

bool DirectPool::holds(const void* memory, int64_t bytes) const {
  const auto offset = reinterpret_cast<std::intptr_t>(memory) - reinterpret_cast<std::intptr_t>(begin_);
  return bytes_ > 0 && offset >= 0 && offset <= bytes_ - bytes;
}

}  // namespace ferry
