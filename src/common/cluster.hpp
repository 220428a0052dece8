// The other nodes, as one rank's warps see them.
//
// A rank sends its tokens to one rank of each other node: its relay there. It is that relay's remote source,
// and has a staging area in the relay's message memory. There the relay's node reads its lists and rows, and
// writes the partials for it.
//
// Warps know ranks by position: this node's come first, and then the other nodes' in order. So the code
// for one node serves a cluster as it is. Experts are numbered to match.
#pragma once

#include "common/wire.hpp"

namespace ferry {

/// The other end of a channel.
struct alignas(8) Peer {
  int16_t position;
  int16_t channel;
  int16_t node_first;  ///< The position of its node's first rank.
  int16_t node_ranks;
};

/// A rank of another node.
struct alignas(8) RemoteRank {
  int16_t relay;          ///< Its relay on this node.
  int16_t staging_index;  ///< Among that relay's staging areas.
  int16_t node;           ///< An index into `Cluster::relays`.
};

struct ChannelState;

/// All that a regrouping can change about a rank's part in the network. The kernels read it from the window,
/// because a graph keeps the arguments that it was captured with.
///
///   a rank's message memory:  | staging areas | packets for each slot | channel states | network buffer |
///
/// Its size follows the number of remote sources, so it is mapped apart from the window. The node's other
/// ranks touch only the staging areas and the packets, and the network buffer if rows are read from there.
struct Connections {
  int32_t relays = 0;
  int32_t nodes_before = 0;  ///< How many of the other nodes come before this one in a sum.
  int32_t remote_sources = 0;
  int32_t channels = 0;
  /// Whether the network buffer lies outside the message memory. With a proxy, it is then in host memory.
  bool host_staged = false;
  int64_t packets_offset = 0;  ///< It is equal on all ranks of a node, like the next.
  int64_t packets_bytes = 0;   ///< In each slot, for the packets of all of a relay's remote sources.
  ChannelState* states = nullptr;
  std::byte* net_buffer = nullptr;
  std::byte* message_memory[kMaxNodeRanks] = {};  ///< Of each rank of the node.
};

/// Written when the window is made.
struct Cluster {
  Connections connections;
  int16_t position_of[kMaxRanks];
  int16_t rank_at[kMaxRanks];
  RemoteRank remote_ranks[kMaxRanks];  ///< By position.
  Peer relays[kMaxRanks];              ///< One for each other node, in order.
  Peer remote_sources[kMaxRanks];      ///< By staging area.
};

/// Where a GPU-initiated transport sends a channel's writes. Written once, at set-up.
struct Address {
  int32_t rank;
  int32_t channel;     ///< As that rank numbers it.
  int64_t net_buffer;  ///< Its offset in the memory that the GPU-initiated transport allocated there.
};

/// With a GPU-initiated transport: what the warps track of one channel, in place of a proxy.
struct GpuChannelState {
  Address address;
  uint64_t posted;    ///< Messages posted so far.
  uint64_t freed;     ///< Inboxes handed back so far.
  int32_t due_bytes;  ///< Of a message that waits for its credit, or 0.
  int32_t position;   ///< Of the peer, while a message waits.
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
  uint64_t arrived;  ///< As in `ProxyFifo`, like the next two.
  uint64_t delivered;
  uint64_t released;
  int32_t sent_now;
  int32_t received_now;
  int32_t records[kOutboxes];  ///< Packed so far.
  MessageHead outgoing[kOutboxes];
  MessageHead incoming[kInboxes];
  GpuChannelState gpu_transport;
};

/// How far a rank has come in fetching the packet of one remote rank.
struct PacketFetch {
  uint64_t pieces;   ///< Asked for so far, in all calls.
  int32_t messages;  ///< That the packet has. It is done at `message == messages`.
  int32_t message;
  int32_t piece;  ///< The next of that message.
  int32_t message_bytes;
  /// For all warps: the piece that has arrived, and where it goes among this rank's packets.
  int64_t copy_bytes;
  int64_t copy_to;
};

/// See kernels/internode/fetching.hpp. The arrays are by position.
struct FetchState {
  uint64_t any_skipped;
  uint64_t busy;                                ///< Whether pieces were asked for in the last turn.
  uint64_t used;                                ///< Bytes of this rank's packets, in the slot of the call.
  uint64_t calls[kSlots][kMaxRanks];            ///< The last in which this rank fetched the packet.
  int32_t lines[kSlots][kMaxRanks][kOutboxes];  ///< Like `packet_lines`, which a late relay may still write.
  PacketFetch packets[kMaxRanks];
};

/// A window's network region. Peers touch only `packet_lines`.
struct NetworkRegion {
  Cluster cluster;
  /// [slot][position][message]: where a relay has unpacked a message among its packets, in cache lines.
  int32_t packet_lines[kSlots][kMaxRanks][kOutboxes];
  uint64_t commands;  ///< Posted so far.
  uint64_t watched;   ///< Whether a warp is polling the FIFO, or a GPU-initiated transport's signals.
  uint64_t flushing;  ///< Whether one is waiting for a GPU-initiated transport's puts.
  GpuTransportTotals totals;
  FetchState fetch;
};

// A high-throughput call across nodes cuts each batch into chunks, of one message each, and passes through
// them in rounds (kernels/primitives/rounds.hpp). This is what happens to chunk c in each round:
//
//   round      c       c+1     c+2     c+3     c+4     c+5     c+6     c+7     c+8
//
//   dispatch   pack, send              unpack, publish gather          credit  send c+8
//              |------------- kPackAhead --------------|-- kRoundLag --|
//                                      |--------- kRoundsHeld ---------|
//              |-------------------------- kInboxes ---------------------------|
//
//   combine    partials        sum, send               merge, credit
//              |-- kRoundLag --|---- kChunksBehind ----|
//              |--------- kRoundsHeld ---------|
//              |--------------------- kChunksHeld ---------------------|
//
// The token's rank packs, publishes and merges, its relay unpacks and sums, and the experts' ranks gather and
// write partials. Messages and credits leave as a round closes. A combine may cut each chunk into several
// slices, of one round each: `kRoundLag` and `kRoundsHeld` then count slices, and the other two still count
// chunks.

/// No warp opens a round before its whole node has closed the one this far back.
inline constexpr int32_t kRoundLag = 2;
/// A ring slot, also of a staging area, is written in one round, read `kRoundLag` later, and free after as
/// many again.
inline constexpr int32_t kRoundsHeld = 2 * kRoundLag;

/// As far ahead as the credits allow: an inbox is handed back one round before its next message is sent. At 4
/// or more, the first unpacking also follows a barrier of the node, as it must: it overwrites the lists.
inline constexpr int32_t kPackAhead = kInboxes - kRoundLag - 1;
static_assert(kPackAhead >= kRoundsHeld);
/// However the nodes slice, each has sent chunk c by the end of chunk c+2, and none waits for it before c+3.
inline constexpr int32_t kChunksBehind = 3;
static_assert(kChunksBehind + 2 <= kInboxes);
/// If relays forward partials, a token keeps its slot in its rank's ring until the other nodes' rows arrive,
/// and the slot is free `kRoundLag` later.
inline constexpr int32_t kChunksHeld = kChunksBehind + kRoundsHeld;

/// A staging area: | flags | record offsets | data |. The data holds the remote
/// source's lists, then its rows if they arrive outside the window, and in combine a ring of partials. Calls
/// share it, because a high-throughput call across nodes runs in one half, and ends with a barrier of the
/// node.
struct StagingLayout {
  static constexpr int64_t kFlags = int64_t{kRoundsHeld} * Chunks::kMaxChunkTokens;
  static constexpr int64_t kRecordOffsetsOffset = kFlags * 8;
  static constexpr int64_t kDataOffset = 2 * kRecordOffsetsOffset;
  /// A message holds at least this many of a call's widest rows.
  static constexpr int64_t kMinRows = 8;

  int64_t data_bytes = 0;

  /// At 8 peer indices a round has room for a quarter of a message's tokens, and at any number for one token.
  static constexpr StagingLayout make(int64_t chunk_bytes, int64_t node_ranks) {
    return {chunk_bytes * max<int64_t>(8, ceil_div(kRoundsHeld * node_ranks, kMinRows))};
  }

  FERRY_SHARED constexpr int64_t offset_of(int32_t staging_index) const {
    return staging_index * (kDataOffset + data_bytes);
  }
};

struct RecvStaging {
  uint64_t* flags;          ///< [ring slot][peer index]
  int64_t* record_offsets;  ///< [ring slot]: where in the relay's message memory a token's record is, or 0.
  std::byte* data;
};

/// What low-latency calls need for the batch of `Config::low_latency`, whatever its routing. It is equal on
/// all ranks, and all zero if there is no such batch.
struct LowLatencySizes {
  int32_t tokens = 0;
  int64_t data_bytes = 0;  ///< In each slot.
  int64_t message_bytes = 0;
  /// All the partials for one node's tokens. A relay gets no more, however many remote sources it has.
  int64_t partials_bytes = 0;
  int64_t packet_bytes = 0;  ///< Of a dispatch.
};

/// What the kernels know of the network, and no regrouping changes. It is not set if the group is one node.
struct Network {
  NetworkRegion* net_region = nullptr;
  ProxyFifo* fifo = nullptr;   ///< With a proxy.
  const void* port = nullptr;  ///< With a GPU-initiated transport: what its device code needs.
  int32_t other_nodes = 0;     ///< With those whose ranks are all excluded.
  int32_t max_node_ranks = 0;
  int64_t chunk_bytes = 0;  ///< The most in a high-throughput message. Only a packet may fill a whole outbox.
  NetBufferLayout layout;
  StagingLayout staging_layout;
  int64_t partials_bytes = 0;  ///< See `LowLatencySizes`.
};

}  // namespace ferry
