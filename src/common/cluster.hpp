// The other nodes, as one rank's warps see them.
//
// A rank sends its tokens to one rank of each other node: its relay there. It is that relay's remote source,
// and has a staging area in the relay's window, where the node finds its lists and rows and leaves its
// partials.
//
// Warps know ranks by position: this node's come first, and then the other nodes' in order. So the code
// for one node serves a cluster as it is. Experts are numbered to match.
#pragma once

#include "common/wire.hpp"

namespace ferry {

/// The far end of a channel.
struct alignas(8) Peer {
  int16_t position;
  int16_t channel;
  int16_t node_first;  ///< The position of its node's first rank.
  int16_t node_ranks;
};

/// A rank of another node.
struct alignas(8) RemoteRank {
  int16_t relay;          ///< Its relay on this node.
  int16_t staging_index;  ///< Among that relay's.
  int16_t node;           ///< An index into `Cluster::relays`.
};

/// Written once, at set-up.
struct Cluster {
  int16_t position_of[kMaxRanks];
  int16_t rank_at[kMaxRanks];
  RemoteRank remote_ranks[kMaxRanks];  ///< By position.
  Peer relays[kMaxRanks];              ///< One for each other node, in order.
  Peer remote_sources[kMaxRanks];      ///< By staging area.
};

/// Where a GPU-initiated transport takes a channel's writes. Written once, at set-up.
struct Address {
  int32_t rank;
  int32_t channel;     ///< As that rank numbers it.
  int64_t net_buffer;  ///< Its offset in the memory that the GPU-initiated transport allocated there.
};

/// What a proxy would know of one channel.
struct GpuChannelState {
  Address address;
  uint64_t posted;    ///< Messages.
  uint64_t freed;     ///< Inboxes.
  int32_t due_bytes;  ///< Of a message that waits for its credit, or 0.
  int32_t position;   ///< Of the peer, while one does.
};

/// As in `Stats`.
struct GpuTransportTotals {
  uint64_t bytes;
  uint64_t data_writes;
};

/// What this rank's warps have done with one channel.
struct ChannelState {
  uint64_t sent;  ///< Before this step, like `received`.
  uint64_t received;
  uint64_t arrived;  ///< As in `ProxyFifo`, like `delivered`.
  uint64_t delivered;
  int32_t sent_now;
  int32_t received_now;
  int32_t records[kOutboxes];  ///< Packed so far.
  MessageHead outgoing[kOutboxes];
  MessageHead incoming[kInboxes];
  GpuChannelState gpu_transport;
};

/// A window's network region: | Network region | staging areas | a ChannelState for each channel |. Peers
/// touch only the staging areas.
struct NetworkRegion {
  Cluster cluster;
  uint64_t commands;  ///< Posted so far.
  uint64_t watched;   ///< Whether a warp is polling the FIFO, or a GPU-initiated transport's signals.
  uint64_t flushing;  ///< Whether one is waiting for a GPU-initiated transport's puts.
  GpuTransportTotals totals;
};

/// Warps pass through a call in rounds, and none opens a round before its whole node has closed the one
/// this far back.
inline constexpr int32_t kRoundLag = 2;
/// A staging area's rows are written in one round and read a lag later, and are free after another lag.
inline constexpr int32_t kRoundsHeld = 2 * kRoundLag;

/// In dispatch, packing runs this many chunks ahead: as far as the credits allow. At 4 or more the first
/// landing also follows a barrier of the node, as it must, since it overwrites the lists.
inline constexpr int32_t kPackAhead = kInboxes - kRoundLag - 1;
static_assert(kPackAhead >= kRoundsHeld);
/// In combine, a chunk is sent at most two chunks after its start, which leaves it one or more to travel.
inline constexpr int32_t kChunksBehind = 3;
static_assert(kChunksBehind + 2 <= kInboxes);
/// When rows travel apart, a token keeps its place in the ring until the other nodes' rows are in.
inline constexpr int32_t kChunksHeld = kChunksBehind + kRoundLag;

/// A staging area: | flags | landings | data | a packet for each slot |. The data is the remote source's
/// lists, then its rows if they landed in host memory, and in combine a ring of partials. It needs no slots,
/// because a call that streams across nodes runs in one half, and ends with a barrier of the node.
struct StagingLayout {
  static constexpr int64_t kFlags = int64_t{kRoundsHeld} * Chunks::kMaxChunkTokens;
  static constexpr int64_t kRecordOffsetsOffset = kFlags * 8;
  static constexpr int64_t kDataOffset = 2 * kRecordOffsetsOffset;
  /// A message holds at least this many of a call's widest rows.
  static constexpr int64_t kMinRows = 8;

  int64_t data_bytes = 0;
  int64_t packet_bytes = 0;

  /// Room for a quarter of a message's tokens a round at 8 peer indices, and for one token at any number.
  static constexpr StagingLayout make(int64_t chunk_bytes, int64_t packet_bytes, int64_t node_ranks) {
    return {chunk_bytes * max<int64_t>(8, ceil_div(kRoundsHeld * node_ranks, kMinRows)), packet_bytes};
  }

  static constexpr int64_t kFirstOffset = round_up(sizeof(NetworkRegion), 4096);
  FERRY_SHARED constexpr int64_t offset_of(int32_t staging) const {
    return kFirstOffset + staging * (kDataOffset + data_bytes + kSlots * packet_bytes);
  }
  /// In a staging area's data.
  FERRY_SHARED constexpr int64_t packet_offset(int64_t slot) const {
    return data_bytes + slot * packet_bytes;
  }
};

struct RecvStaging {
  uint64_t* flags;          ///< [place][peer index]
  int64_t* record_offsets;  ///< [place]: where in the relay's window a token's record is, or 0.
  std::byte* data;
};

/// Not set if the group is one node.
struct Network {
  NetworkRegion* net_region = nullptr;
  ChannelState* states = nullptr;
  ProxyFifo* fifo = nullptr;   ///< With a proxy.
  const void* port = nullptr;  ///< With a GPU-initiated transport: what its device code needs.
  std::byte* net_buffer = nullptr;
  bool host_staged =
      false;  ///< The network buffer is not in the window. With a proxy, it is then in host memory.
  int32_t relays = 0;
  int32_t nodes_before = 0;  ///< How many of the other nodes come before this one in a sum.
  int32_t remote_sources = 0;
  int32_t channels = 0;
  int32_t max_node_ranks = 0;
  int64_t chunk_bytes = 0;  ///< The most in a message of a stream. Only a packet may fill a whole box.
  NetBufferLayout layout;
  StagingLayout staging_layout;
};

}  // namespace ferry
