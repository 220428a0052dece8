// Hands out the part of a window that peers read in place.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "bootstrap/windows.hpp"
#include "common/portable.hpp"
#include "common/text.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// Buffers come from its start and segments from its end. Each keeps the pool and the window alive.
class DirectPool : public std::enable_shared_from_this<DirectPool> {
 public:
  static constexpr std::int64_t kAlignment = 256;
  static constexpr std::int64_t kSegmentAlignment = 512;

  /// For `await_kernels`, see `Device::kernel_waiter`.
  DirectPool(Mapping window, std::int64_t offset, std::int64_t bytes, std::function<void()> await_kernels)
      : window_(std::move(window)),
        begin_(window_.get() + offset),
        bytes_(bytes),
        await_kernels_(std::move(await_kernels)) {}

  /// A graph writes its buffers in every replay, also after they were freed. So other buffers lie behind all
  /// that graphs have had. The result is null if only that leaves no room.
  Buffer allocate(std::int64_t bytes, bool for_graph) {
    if (bytes < 0) reject("bytes is ", bytes, "; use 0 or more");
    if (bytes == 0) return {window_, begin_};
    const std::scoped_lock lock(mutex_);
    if (bytes > bytes_ - first_gap(0, bytes)) {
      int64_t in_use = 0;
      for (const auto& [begin, use] : used_) in_use += use.end - begin;
      reject("the direct pool has no room for ", bytes, " bytes: direct_bytes is ", bytes_, " and ", in_use,
             " are in use; raise direct_bytes, or free earlier buffers");
    }
    const int64_t offset = first_gap(for_graph ? 0 : round_up(graphs_end_, kAlignment), bytes);
    if (bytes > bytes_ - offset) return nullptr;
    buffers_end_ = max(buffers_end_, offset + bytes);
    if (for_graph) graphs_end_ = max(graphs_end_, offset + bytes);
    return take(offset, bytes);
  }

  /// Null if there is no room. It is never memory that `allocate` has given out, since a graph or another
  /// stream may still use a buffer that was freed.
  Buffer allocate_segment(std::int64_t bytes) {
    if (bytes <= 0) reject("bytes is ", bytes, "; use 1 or more");
    const std::scoped_lock lock(mutex_);
    int64_t end = bytes_;
    const auto start = [&] { return (end - bytes) / kSegmentAlignment * kSegmentAlignment; };
    for (auto use = used_.rbegin(); use != used_.rend() && use->second.end > start(); ++use) end = use->first;
    return end >= bytes && start() >= buffers_end_ ? take(start(), bytes) : nullptr;
  }

  std::byte* begin() const { return begin_; }
  std::int64_t bytes() const { return bytes_; }

  /// Whether all of this memory lies in the pool.
  bool holds(const void* memory, std::int64_t bytes) const {
    return bytes_ > 0 && offset_of(memory) >= 0 && offset_of(memory) <= bytes_ - bytes;
  }

  /// Keeps the buffer that holds this memory from being handed out again, for as long as the result lives.
  Buffer pin(const void* memory) {
    const std::scoped_lock lock(mutex_);
    const auto after = used_.upper_bound(offset_of(memory));
    return after == used_.begin() ? nullptr : std::prev(after)->second.buffer.lock();
  }

  /// Notes that a queued receive half reads this memory, until `clear_readers`.
  void add_readers(const void* memory, std::int64_t bytes) {
    const Range range{offset_of(memory), offset_of(memory) + bytes};
    being_read_ = being_read_.end == 0
                      ? range
                      : Range{min(being_read_.begin, range.begin), max(being_read_.end, range.end)};
  }

  bool may_have_readers(const void* memory, std::int64_t bytes) const {
    return bytes > 0 && offset_of(memory) < being_read_.end && offset_of(memory) + bytes > being_read_.begin;
  }

  void clear_readers() { being_read_ = {}; }

 private:
  struct Range {
    std::int64_t begin = 0;
    std::int64_t end = 0;
  };
  struct Use {
    std::int64_t end = 0;
    std::weak_ptr<void> buffer;
  };

  /// Where `bytes` would first fit, from `offset` on, if the pool had no end.
  std::int64_t first_gap(std::int64_t offset, std::int64_t bytes) const {
    for (const auto& [begin, use] : used_) {
      if (begin - offset >= bytes) break;
      offset = max(offset, round_up(use.end, kAlignment));
    }
    return offset;
  }

  Buffer take(std::int64_t offset, std::int64_t bytes) {
    Buffer buffer(begin_ + offset, [pool = shared_from_this(), offset](void*) {
      // The last buffer to outlive its exchange unmaps the window, which waits for no kernel.
      if (pool.use_count() == 1) pool->await_kernels_();
      const std::scoped_lock held(pool->mutex_);
      pool->used_.erase(offset);
    });
    used_[offset] = {offset + bytes, buffer};
    return buffer;
  }

  std::int64_t offset_of(const void* memory) const {
    return reinterpret_cast<std::intptr_t>(memory) - reinterpret_cast<std::intptr_t>(begin_);
  }

  Mapping window_;
  std::byte* begin_;
  std::int64_t bytes_;
  std::function<void()> await_kernels_;
  std::mutex mutex_;
  std::map<std::int64_t, Use> used_;  ///< By where a buffer begins.
  std::int64_t buffers_end_ = 0;      ///< The furthest that `allocate` has ever reached.
  std::int64_t graphs_end_ = 0;       ///< The same, for graphs.
  Range being_read_;  ///< It covers all that may be being read. The exchange's lock guards it.
};

}  // namespace ferry
