// Gives each rank of a node a window at set-up, and maps it into the node's other ranks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "bootstrap/descriptor.hpp"
#include "bootstrap/host_id.hpp"
#include "bootstrap/nodes.hpp"
#include "ferry/group.hpp"

namespace ferry {

/// A window as one rank sees it. The mapping lasts as long as any copy.
using Mapping = std::shared_ptr<std::byte>;

/// What another process needs to map a window, besides its descriptor if it has one.
struct WindowHandle {
  std::int64_t bytes = 0;  ///< The allocated size, which may be more than was asked for.
  std::array<std::byte, 64> token{};
};

/// One kind of memory that ranks can share.
class WindowMemory {
 public:
  struct Created {
    Mapping mapping;
    WindowHandle handle;
    Descriptor descriptor;
  };

  virtual ~WindowMemory() = default;

  /// Returns zeroed memory of at least this size.
  virtual Created create(std::int64_t bytes) = 0;
  /// Maps the window of another process.
  virtual Mapping open(const WindowHandle& handle, const Descriptor& descriptor) = 0;
  /// Makes the window of another thread of this process usable.
  virtual void adopt(const WindowHandle& /*handle*/, const Mapping& /*mapping*/) {}
  /// Between any two of host memory and mapped windows. It returns when the bytes have arrived.
  virtual void copy(void* to, const void* from, std::int64_t bytes) { std::memcpy(to, from, bytes); }
  virtual bool crosses_hosts() const { return false; }
};

struct Windows {
  std::vector<Mapping> mappings;  ///< Indexed by member, like `bytes`.
  std::vector<std::int64_t> bytes;
  bool shares_addresses = false;  ///< Whether another member is a thread of this process.
};

/// A window that a new process makes before it is included, so that the members do not wait for that.
struct PreparedWindow {
  std::int64_t bytes = 0;  ///< As asked for.
  WindowMemory::Created window;
};

/// Collective over the whole group; `members` are the ranks of this rank's node. Throws `SetupError` on all
/// ranks if any rank cannot map any member's window. It takes the `prepared` one if that has this size.
Windows map_windows(const Group& group, const std::vector<int>& members, WindowMemory& memory,
                    std::int64_t bytes, double timeout_seconds, PreparedWindow& prepared);

/// Collective. Groups the ranks by host.
Cliques find_hosts(const Group& group);
/// Collective. Finds the cliques by trying to map small windows, because a process may not even see its
/// peers' devices. A window counts only if a write to it arrives: broken PCIe peer access maps well, and then
/// loses writes.
Cliques probe_windows(const Group& group, WindowMemory& memory, double timeout_seconds);

}  // namespace ferry
