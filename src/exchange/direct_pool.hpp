// Hands out the part of a window that peers read in place.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "ferry/types.hpp"
#include "platform/windows.hpp"

namespace ferry {

/// First fit. A buffer keeps the pool and the window alive.
class DirectPool : public std::enable_shared_from_this<DirectPool> {
 public:
  static constexpr std::int64_t kAlignment = 256;

  DirectPool(Mapping window, std::int64_t offset, std::int64_t bytes);

  Buffer allocate(std::int64_t bytes);
  /// Whether all of this memory lies in the pool.
  bool holds(const void* memory, std::int64_t bytes) const;

 private:
  Mapping window_;
  std::byte* begin_;
  std::int64_t bytes_;
  std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> used_;  ///< From where a buffer begins to where it ends.
};

}  // namespace ferry
