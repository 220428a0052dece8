// Computes the sizes of the network region and the message memory, which a rank holds for its traffic with
// other nodes. Nothing here touches a device or a network, so `ferry plan` uses it too.
#pragma once

#include <algorithm>

#include "bootstrap/nodes.hpp"
#include "common/window_layout.hpp"

namespace ferry {

/// The range of the size of a message between nodes, unless `Config::message_bytes` sets it.
inline constexpr int64_t kMinDefaultMessageBytes = 512 << 10;
inline constexpr int64_t kMaxDefaultMessageBytes = 2 << 20;

/// One message for each other node adds up to this. So many nodes get smaller messages, and the memory for
/// all of them grows slowly.
inline constexpr int64_t kAllMessagesBytes = 14 << 20;

struct NetworkRegionPlan {
  static constexpr int64_t kRegionBytes = round_up(sizeof(NetworkRegion), 4096);

  Network net;                ///< Its pointers are not set.
  Connections connections;    ///< Nor are these, and it assumes no staging in host memory.
  int64_t states_offset = 0;  ///< In the message memory, like the next.
  int64_t net_buffer_offset = 0;
  int64_t net_buffer_bytes = 0;

  /// It is not empty even if all other nodes are excluded.
  int64_t message_memory_bytes() const {
    return std::max(net_buffer_offset + (connections.host_staged ? 0 : net_buffer_bytes),
                    WindowLayout::kPageBytes);
  }
};

/// Room for one message of each remote source, or for as much of several as the partials can fill.
inline int64_t packets_bytes(const Network& net, int64_t sources) {
  const int64_t one_each = sources * net.layout.message_bytes;
  if (net.partials_bytes == 0) return one_each;
  const int64_t heads = sources * kOutboxes * (RowMessage::head_bytes(Chunks::kMaxChunkTokens) + kLineBytes);
  return std::clamp(round_up(net.partials_bytes + heads, kLineBytes), one_each, kOutboxes * one_each);
}

/// The same for a rank that may have to fetch the packets of all remote ranks. With no batch to size that
/// for, there is room for those of one silent relay.
inline int64_t packets_bytes_with_fetched(int64_t usual, int64_t remote_ranks, const LowLatencySizes& sizes) {
  if (sizes.tokens == 0) return 2 * usual;
  const int64_t heads =
      remote_ranks * kOutboxes * (RowMessage::head_bytes(Chunks::kMaxChunkTokens) + kLineBytes);
  return std::max(
      {usual, remote_ranks * sizes.packet_bytes, round_up(sizes.partials_bytes + heads, kLineBytes)});
}

/// `message_bytes` is as in `Config`. With `may_skip`, calls can go on without a silent rank.
inline NetworkRegionPlan plan_net_region(const Nodes& nodes, int rank, const WindowLayout& layout,
                                         int64_t message_bytes, const LowLatencySizes& sizes,
                                         bool may_skip = false) {
  const int own_node = nodes.node_of(rank);
  NetworkRegionPlan plan;
  Network& net = plan.net;
  const std::vector<int> others = nodes.others(rank);
  net.other_nodes = nodes.count() - 1;
  Connections& connections = plan.connections;
  connections.relays = static_cast<int32_t>(others.size());
  connections.nodes_before = index_in(others, own_node);
  connections.remote_sources = static_cast<int32_t>(nodes.remote_sources(rank).size());
  connections.channels = static_cast<int32_t>(nodes.peers(rank).size());
  net.max_node_ranks = nodes.largest();
  net.chunk_bytes = round_up(message_bytes, kLineBytes);
  int64_t packet_bytes = sizes.message_bytes;
  if (message_bytes == 0) {
    const int64_t wanted = std::min(layout.data_bytes, kAllMessagesBytes / (nodes.count() - 1));
    net.chunk_bytes =
        round_up(std::clamp(wanted, kMinDefaultMessageBytes, kMaxDefaultMessageBytes), kLineBytes);
    // A window that is far larger than the sized batch needs is meant for other batches too. A rank's
    // partials fill about a slot, and are spread over the nodes.
    if (layout.data_bytes > 2 * sizes.data_bytes) {
      const int64_t share = std::min(layout.data_bytes, kAllMessagesBytes) / nodes.count();
      packet_bytes = std::max(packet_bytes, round_up(share, kLineBytes));
    }
  }
  net.layout.message_bytes = std::max(net.chunk_bytes, packet_bytes);
  if (may_skip) net.layout.keep_packets(nodes.ranks());
  net.partials_bytes = sizes.partials_bytes;
  net.staging_layout = StagingLayout::make(net.chunk_bytes, nodes.size(own_node));
  plan.net_buffer_bytes = round_up(net.layout.start_of(connections.channels), WindowLayout::kPageBytes);

  size_t sources = 0;
  size_t channels = 0;
  for (const int member : nodes.present(own_node)) {
    sources = std::max(sources, nodes.remote_sources(member).size());
    channels = std::max(channels, nodes.peers(member).size());
  }
  connections.packets_offset = net.staging_layout.offset_of(static_cast<int32_t>(sources));
  connections.packets_bytes = packets_bytes(net, static_cast<int64_t>(sources));
  if (may_skip) {
    connections.packets_bytes =
        packets_bytes_with_fetched(connections.packets_bytes, nodes.ranks() - nodes.size(own_node), sizes);
  }
  plan.states_offset = connections.packets_offset + kSlots * connections.packets_bytes;
  plan.net_buffer_offset = round_up(
      plan.states_offset + static_cast<int64_t>(channels * sizeof(ChannelState)), WindowLayout::kPageBytes);
  return plan;
}

}  // namespace ferry
