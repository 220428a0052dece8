#include "net/network_region.hpp"

#include <algorithm>

#include "runtime/sizing.hpp"

namespace ferry {

HarbourPlan plan_harbour(const Nodes& nodes, int rank, const WindowLayout& layout, int64_t message_bytes) {
  const int home = nodes.node_of(rank);
  HarbourPlan plan;
  Network& net = plan.net;
  const std::vector<int> others = nodes.others(rank);
  net.relays = static_cast<int32_t>(others.size());
  net.nodes_before = index_in(others, home);
  net.guests = static_cast<int32_t>(nodes.guests(rank).size());
  net.channels = static_cast<int32_t>(nodes.peers(rank).size());
  net.most_node_ranks = nodes.largest();
  net.chunk_bytes = net.layout.message_bytes = round_up(message_bytes, kLineBytes);
  if (message_bytes == 0) {
    net.chunk_bytes = default_chunk_bytes(layout, nodes.count() - 1);
    net.layout.message_bytes = std::max(net.chunk_bytes, default_parcel_bytes(layout, nodes.count()));
  }
  net.berths = BerthLayout::make(net.chunk_bytes, net.layout.message_bytes, nodes.size(home));
  plan.wire_bytes = round_up(net.layout.start_of(net.channels), WindowLayout::kPageBytes);

  size_t berths = 0;
  size_t channels = 0;
  for (const int member : nodes.present(home)) {
    berths = std::max(berths, nodes.guests(member).size());
    channels = std::max(channels, nodes.peers(member).size());
  }
  plan.states_offset = net.berths.offset_of(static_cast<int32_t>(berths));
  plan.harbour_bytes = plan.states_offset + static_cast<int64_t>(channels * sizeof(ChannelState));
  return plan;
}

}  // namespace ferry
