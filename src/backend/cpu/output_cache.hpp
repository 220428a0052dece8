// Memory for a CPU rank's outputs. Faulting in fresh pages takes several times as long as filling them, so
// the last few large blocks are kept for reuse. The kernel may take their pages back whenever it needs them.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "ferry/types.hpp"

namespace ferry {

/// A buffer may outlive the cache, and be freed by any thread.
class OutputCache : public std::enable_shared_from_this<OutputCache> {
 public:
  Buffer allocate(std::int64_t bytes);

 private:
  struct Block {
    Buffer memory;
    std::int64_t bytes = 0;
  };

  Block take(std::int64_t bytes);
  void keep(Block block);

  std::mutex mutex_;
  std::vector<Block> idle_;  ///< The oldest first.
};

/// Zeroed, and aligned to a page.
Buffer map_private_memory(std::int64_t bytes);

}  // namespace ferry
