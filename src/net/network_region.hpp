// The sizes of what a rank holds for the other nodes. Nothing here touches a device or a network.
#pragma once

#include "bootstrap/nodes.hpp"
#include "common/window_layout.hpp"

namespace ferry {

/// The range of the size of a message between nodes, unless `Config::message_bytes` sets it.
inline constexpr int64_t kMinDefaultMessageBytes = 512 << 10;
inline constexpr int64_t kMaxDefaultMessageBytes = 2 << 20;

struct NetworkRegionPlan {
  Network net;                   ///< Without its pointers, and not staged.
  int64_t net_region_bytes = 0;  ///< Equal on all ranks of a node.
  int64_t states_offset = 0;     ///< In the network region.
  int64_t net_buffer_bytes = 0;
};

/// `message_bytes` is as in `Config`.
NetworkRegionPlan plan_net_region(const Nodes& nodes, int rank, const WindowLayout& layout,
                                  int64_t message_bytes);

}  // namespace ferry
