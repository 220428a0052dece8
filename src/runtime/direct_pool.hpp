// Hands out the part of a window that peers read in place.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "bootstrap/windows.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// It allocates by first fit. A buffer keeps the pool and the window alive.
class DirectPool : public std::enable_shared_from_this<DirectPool> {
 public:
  static constexpr std::int64_t kAlignment = 256;

  DirectPool(Mapping window, std::int64_t offset, std::int64_t bytes);

  Buffer allocate(std::int64_t bytes);
  /// Whether all of this memory lies in the pool.
  bool holds(const void* memory, std::int64_t bytes) const;

  /// Keeps the buffer that holds this memory from being handed out again, for as long as the result lives.
  Buffer pin(const void* memory);
  /// Notes that peers may still be reading this memory, until `clear_readers`.
  void add_readers(const void* memory, std::int64_t bytes);
  bool may_have_readers(const void* memory, std::int64_t bytes) const;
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

  std::int64_t offset_of(const void* memory) const;

  Mapping window_;
  std::byte* begin_;
  std::int64_t bytes_;
  std::mutex mutex_;
  std::map<std::int64_t, Use> used_;  ///< By where a buffer begins.
  Range being_read_;  ///< It covers all that peers may be reading. The exchange's lock guards it.
};

}  // namespace ferry
