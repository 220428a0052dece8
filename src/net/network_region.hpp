// The sizes of what a rank holds for the other nodes. Nothing here touches a device or a network.
#pragma once

#include "common/window_layout.hpp"
#include "bootstrap/nodes.hpp"

namespace ferry {

struct HarbourPlan {
  Network net;                ///< Without its pointers, and not staged.
  int64_t harbour_bytes = 0;  ///< Equal on all ranks of a node.
  int64_t states_offset = 0;  ///< In the harbour.
  int64_t wire_bytes = 0;
};

/// `message_bytes` is as in `Config`.
HarbourPlan plan_harbour(const Nodes& nodes, int rank, const WindowLayout& layout, int64_t message_bytes);

}  // namespace ferry
