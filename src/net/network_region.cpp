// The default message sizes, and the layout that follows from them.
#include "net/network_region.hpp"

#include <algorithm>

namespace ferry {
namespace {

/// One message for each other node adds up to this. So many nodes get smaller messages, and the memory for
/// all of them grows slowly.
constexpr int64_t kAllMessagesBytes = 14 << 20;

int64_t default_chunk_bytes(const WindowLayout& layout, int other_nodes) {
  const int64_t wanted = std::min(layout.data_bytes, kAllMessagesBytes / other_nodes);
  return round_up(std::clamp(wanted, kMinDefaultMessageBytes, kMaxDefaultMessageBytes), kLineBytes);
}

int64_t default_packet_bytes(const WindowLayout& layout, int nodes) {
  // A rank's partials fill about a slot, and are spread over the nodes.
  return round_up(std::min(layout.data_bytes, kAllMessagesBytes) / nodes, kLineBytes);
}

}  // namespace

NetworkRegionPlan plan_net_region(const Nodes& nodes, int rank, const WindowLayout& layout,
                                  int64_t message_bytes) {
  const int own_node = nodes.node_of(rank);
  NetworkRegionPlan plan;
  Network& net = plan.net;
  const std::vector<int> others = nodes.others(rank);
  net.relays = static_cast<int32_t>(others.size());
  net.nodes_before = index_in(others, own_node);
  net.remote_sources = static_cast<int32_t>(nodes.remote_sources(rank).size());
  net.channels = static_cast<int32_t>(nodes.peers(rank).size());
  net.max_node_ranks = nodes.largest();
  net.chunk_bytes = net.layout.message_bytes = round_up(message_bytes, kLineBytes);
  if (message_bytes == 0) {
    net.chunk_bytes = default_chunk_bytes(layout, nodes.count() - 1);
    net.layout.message_bytes = std::max(net.chunk_bytes, default_packet_bytes(layout, nodes.count()));
  }
  net.staging_layout = StagingLayout::make(net.chunk_bytes, net.layout.message_bytes, nodes.size(own_node));
  plan.net_buffer_bytes = round_up(net.layout.start_of(net.channels), WindowLayout::kPageBytes);

  size_t sources = 0;
  size_t channels = 0;
  for (const int member : nodes.present(own_node)) {
    sources = std::max(sources, nodes.remote_sources(member).size());
    channels = std::max(channels, nodes.peers(member).size());
  }
  plan.states_offset = net.staging_layout.offset_of(static_cast<int32_t>(sources));
  plan.net_region_bytes = plan.states_offset + static_cast<int64_t>(channels * sizeof(ChannelState));
  return plan;
}

}  // namespace ferry
