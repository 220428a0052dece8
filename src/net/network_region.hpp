// Computes the sizes of the network region and the network buffer, which a rank holds for its traffic with
// other nodes. Nothing here touches a device or a network, so `ferry plan` uses it too.
#pragma once

#include "bootstrap/nodes.hpp"
#include "common/window_layout.hpp"

namespace ferry {

/// The range of the size of a message between nodes, unless `Config::message_bytes` sets it.
inline constexpr int64_t kMinDefaultMessageBytes = 512 << 10;
inline constexpr int64_t kMaxDefaultMessageBytes = 2 << 20;

struct NetworkRegionPlan {
  Network net;                   ///< Its pointers are not set, and it assumes no staging in host memory.
  int64_t net_region_bytes = 0;  ///< It is equal on all ranks of a node.
  int64_t states_offset = 0;     ///< Where the channel states start in the network region.
  int64_t net_buffer_bytes = 0;
};

/// `message_bytes` is as in `Config`.
NetworkRegionPlan plan_net_region(const Nodes& nodes, int rank, const WindowLayout& layout,
                                  int64_t message_bytes);

}  // namespace ferry
