// Gives each rank of a node a window, and maps the others'.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "bootstrap/descriptor.hpp"
#include "bootstrap/nodes.hpp"
#include "ferry/group.hpp"

namespace ferry {

/// A window as one rank sees it. The mapping lasts as long as any copy.
using Mapping = std::shared_ptr<std::byte>;

/// What another process needs to map a window, beside its descriptor if it has one.
struct WindowHandle {
  std::int64_t bytes = 0;  ///< As allocated, so perhaps more than were asked for.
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

  /// Zeroed memory of at least this size.
  virtual Created create(std::int64_t bytes) = 0;
  /// Maps the window of another process.
  virtual Mapping open(const WindowHandle& handle, const Descriptor& descriptor) = 0;
  /// Makes the window of another thread of this process usable.
  virtual void adopt(const WindowHandle& /*handle*/, const Mapping& /*mapping*/) {}
  virtual bool crosses_hosts() const { return false; }
};

struct Windows {
  std::vector<Mapping> mappings;  ///< By member, like `bytes`.
  std::vector<std::int64_t> bytes;
  bool shares_addresses = false;  ///< With a member that is a thread of this process.
};

/// Collective over the whole group; `members` are the ranks of this rank's node. Throws `SetupError` on all
/// ranks if any rank cannot map any member's window.
Windows map_windows(const Group& group, const std::vector<int>& members, WindowMemory& memory,
                    std::int64_t bytes, double timeout_seconds);

/// Collective. The ranks of each host.
Cliques find_hosts(const Group& group);
/// Collective. Finds out by trial, with small windows, since a process may not even see its peers' devices.
Cliques probe_windows(const Group& group, WindowMemory& memory, double timeout_seconds);

/// Equal for two processes that can pass each other descriptors.
std::uint64_t host_id();
/// Equal for the threads of one process.
std::uint64_t process_id();

}  // namespace ferry
