// The layout of a window: the memory of one rank that the other ranks of its node read and write. Up to the
// weights it is equal on all ranks of a node. The network region serves other nodes, as does the message
// memory, which is part of the window only with a GPU-initiated transport: see cluster.hpp and wire.hpp. A
// group of one node may have a send buffer in the place of the network region: see send_buffer.hpp.
//
//   a window:       | Control | slots | network region | weights for each slot | direct pool | messages |
//   a slot:         | SlotHead | tagged | flags | data |
//   a slot's data:  | lists | ring | in high-throughput mode, and packets in low-latency mode
#pragma once

#include "common/cluster.hpp"
#include "common/records.hpp"
#include "common/shape.hpp"
#include "common/tagged.hpp"

namespace ferry {

inline constexpr int64_t kLineBytes = 128;
inline constexpr int32_t kMaxBins = kMaxExperts + kMaxRanks;
inline constexpr int32_t kHistogramEntries = 1 << 16;

struct BadId {
  int64_t token;
  int64_t column;
  int64_t value;
  int64_t experts;
};

/// What the warps add up for `Stats`.
struct Counters {
  static constexpr int32_t kLinkWords = 256;

  uint64_t link_bytes[kLinkWords];  ///< The host sums them. Warps would contend for a single word.
  uint64_t fallbacks;
  uint64_t local_pass_ns;
  uint64_t wait_ns[kMaxRanks];  ///< By rank in the group.
  uint64_t expert_rows[kMaxExperts];
};

/// The ranks that are excluded. Written when the window is made.
struct ExcludedRanks {
  uint64_t any;
  bool at[kMaxRanks];  ///< By position.
};

/// A call whose remote sources' packets are still to be unpacked.
struct QueuedPackets {
  uint64_t epoch;  ///< 0 for none.
  uint64_t signature;
  int32_t messages;  ///< In each packet.
};

/// How far a rank's send buffer is filled.
struct Fill {
  int32_t end_token = 0;   ///< It has all its records for the tokens before this.
  int32_t end_record = 0;  ///< See `SendBuffer::record`.
};

/// The next round of a call with a local pass.
struct BufferRound {
  uint64_t epoch = 0;
  int32_t index = 0;
  int32_t first_token = 0;
  int32_t end_record = 0;  ///< Those before it have been announced.
  Fill room{};             ///< What the buffer can hold from `first_token` on.
  Fill earlier_room{};     ///< What a pass could fill in while the round before was read.
};

/// What a rank keeps between steps. Only its own warps touch it. Each contended word has its own cache line.
struct State {
  /// For eager calls and for captured ones, since a graph may be replayed between two halves.
  static constexpr int32_t kSentEpochs = 2 * kSlots;

  /// Calls that have ended or been sent. On the device, so that a graph replay advances it.
  uint64_t epoch;
  uint64_t failed;
  uint64_t sent_epochs[kSentEpochs];  ///< The epochs of split calls.
  QueuedPackets queued[kSlots];
  BufferRound buffer_round;
  /// It becomes `buffer_round` only when the step ends, since a late block may yet read that.
  BufferRound later_round;
  int64_t pass_began_ns;
  uint64_t bad_calls;
  uint64_t global_scales[kSlots];  ///< How each changed its call's signature: see signature.hpp.
  // Each holds the epoch of the last call that it applied to, so none is cleared.
  uint64_t unexpected;  ///< This rank's ids did not give `PlanCall::expected_ranks`.
  uint64_t flagged;     ///< Some rank set `Signature::kFlag`.
  uint64_t overflowed;  ///< Some rank set `Signature::kOverflow`. The mark lies below the epoch.
  ExcludedRanks excluded_ranks;
  uint64_t decided;             ///< The epoch for which `skipped` was last brought up to date.
  uint64_t skipped[kMaxRanks];  ///< What all warps of that call take `Control::to_skip` to be.
  uint64_t silent_ranks;        ///< How many of `Report::silent` have been marked there.
  alignas(kLineBytes) Counters counters;
  uint64_t awaited_since[kMaxRanks];  ///< By position: when a warp began to wait for its header, or 0.
  // The last warp of a step zeroes these for the next.
  alignas(kLineBytes) uint64_t tickets;
  alignas(kLineBytes) uint64_t send_tickets;
  alignas(kLineBytes) uint64_t arrivals;
  alignas(kLineBytes) uint64_t senders;
  alignas(kLineBytes) uint64_t exits;
  alignas(kLineBytes) uint64_t closers[kRoundLag];
  uint64_t bad_ids;
  BadId bad_id;
  /// Top-k entries per expert in each segment of this rank's tokens.
  alignas(kLineBytes) int32_t histogram[kHistogramEntries];
  alignas(kLineBytes) std::byte quantized[TaggedDispatch::kQuantizedBytes];
};

struct Control {
  uint64_t done[kSlots][kMaxNodeRanks];    ///< The last epoch that each rank completed in the slot.
  uint64_t closed[kSlots][kMaxNodeRanks];  ///< The sequence number of the last round that each rank closed.
  uint64_t suspects[kMaxRanks];            ///< By rank in the group.
  // See skipping.hpp.
  uint64_t to_skip[kMaxRanks];      ///< By position. This rank's own entry says that the others skip it.
  uint64_t held_up[kMaxNodeRanks];  ///< The last epoch in which each rank waited long.
  alignas(kLineBytes) uint64_t error_word;
  uint64_t any_to_skip;
  alignas(kLineBytes) uint32_t asleep;  ///< A CPU rank's futex.
  State state;
};

/// Entry r of each array is written by rank r alone, or by its relay.
struct SlotHead {
  CallHeader headers[kMaxRanks];
  int32_t tokens[kMaxRanks];  ///< In a new high-throughput dispatch: the size of each batch.
  RowOffsets row_offsets[kMaxNodeRanks];
  uint64_t lists_written[kMaxNodeRanks];
  uint64_t lists_read[kMaxNodeRanks];
  int32_t end_tokens[kMaxNodeRanks];  ///< How far each send buffer is filled.
  int32_t counts[kMaxBins + kMaxRanks];
  int32_t first_rows[kMaxBins];  ///< [bin]: where this rank's rows start on the bin's rank.
  /// [local bin][rank]. In this order each has the same writer in every call, so one that arrives late and
  /// unread cannot overwrite another rank's.
  DirectRows direct_rows[DirectRows::kMaxBins];
  uint64_t reading_at[kMaxNodeRanks];  ///< See `Pacing`.

  /// How many of a source's top-k entries name a local expert. At the index `experts_per_rank`, how many
  /// tokens it sends here.
  FERRY_SHARED int32_t& count(const Shape& shape, int32_t source, int32_t index) {
    return counts[shape.count_index(source, index)];
  }
};

struct WindowLayout {
  static constexpr int64_t kControlBytes = round_up(sizeof(Control), 4096);
  /// A NIC registers whole pages, of the GPU or of any host.
  static constexpr int64_t kPageBytes = 64 << 10;
  static constexpr int64_t kHeadBytes = round_up(sizeof(SlotHead), 4096);
  /// Room for 9 flags a token when rows are 5.6 KB or more; shorter rows use less of the data.
  static constexpr int64_t kDataBytesPerFlag = 640;
  static constexpr int64_t kMinFlags = 8192;
  /// Room for a weight per row of the direct pool when rows are 256 bytes or more.
  static constexpr int64_t kDirectBytesPerFactor = 256;

  int64_t flags = 0;
  int64_t data_bytes = 0;
  int64_t num_weights = 0;
  int64_t direct_bytes = 0;
  int64_t net_region_bytes = 0;
  int64_t send_buffer_bytes = 0;
  int64_t message_memory_bytes = 0;  ///< 0 if it is mapped apart.

  static constexpr WindowLayout with_data(int64_t data_bytes, int64_t direct_bytes = 0) {
    return {kMinFlags + data_bytes / kDataBytesPerFlag, data_bytes, direct_bytes / kDirectBytesPerFactor,
            direct_bytes};
  }

  /// The largest layout whose slots end within `window_bytes`.
  static constexpr WindowLayout within(int64_t window_bytes, int64_t direct_bytes) {
    const int64_t spare = window_bytes - with_data(0).net_region_offset();
    const int64_t step = with_data(kDataUnit).net_region_offset() - with_data(0).net_region_offset();
    return with_data(spare / step * kDataUnit, direct_bytes);
  }

  /// The smallest window with `data_bytes` in each slot.
  static constexpr int64_t window_bytes_with(int64_t data_bytes) {
    return with_data(round_up(data_bytes, kDataUnit)).net_region_offset();
  }

  static constexpr int64_t kFlagsOffset = kHeadBytes + kTaggedBytes;
  FERRY_SHARED constexpr int64_t data_offset() const { return kFlagsOffset + flags * 8; }
  FERRY_SHARED constexpr int64_t slot_offset(int64_t slot) const {
    return kControlBytes + slot * (data_offset() + data_bytes);
  }
  FERRY_SHARED constexpr int64_t net_region_offset() const { return slot_offset(kSlots); }
  FERRY_SHARED constexpr int64_t send_buffer_offset() const { return net_region_offset(); }
  FERRY_SHARED constexpr int64_t weights_offset(int64_t slot) const {
    return net_region_offset() + net_region_bytes + send_buffer_bytes + slot * num_weights * 4;
  }
  constexpr int64_t direct_offset() const { return round_up(weights_offset(kSlots), 4096); }
  constexpr int64_t message_memory_offset() const {
    return round_up(direct_offset() + direct_bytes, kPageBytes);
  }
  constexpr int64_t total_bytes() const {
    return message_memory_bytes > 0 ? message_memory_offset() + message_memory_bytes
                                    : direct_offset() + direct_bytes;
  }

 private:
  /// Keeps the data of every slot aligned to a cache line.
  static constexpr int64_t kDataUnit = kDataBytesPerFlag * kLineBytes / 8;
};

/// In high-throughput mode a rank's tokens pass through a ring in its own window. Token t takes ring slot t %
/// depth, in phase t / depth. A ring slot holds one record in dispatch, and one for each peer index in
/// combine. It has one flag that the ring's owner writes, and one for each peer index.
struct Ring {
  /// With fewer, the producer could not lead the consumer.
  static constexpr int32_t kMinDepth = 2;

  int32_t depth = 0;
  int32_t num_peers = 0;
  int64_t offset = 0;  ///< In the slot's data.
  int64_t record_bytes = 0;
  int64_t slot_bytes = 0;

  static constexpr Ring make(const WindowLayout& layout, int64_t offset, int32_t num_peers,
                             int64_t record_bytes, int32_t records_per_slot) {
    const int64_t stride = round_up(record_bytes, kLineBytes);
    const int64_t fit = max<int64_t>(0, layout.data_bytes - offset) / (stride * records_per_slot);
    const int64_t depth = min(min(fit, layout.flags / (num_peers + 1)), kMaxTokens);
    return {static_cast<int32_t>(depth), num_peers, offset, stride, stride * records_per_slot};
  }

  struct Position {
    int32_t slot;
    int32_t phase;
  };
  FERRY_SHARED Position position_of(int32_t token) const { return {token % depth, token / depth}; }
  FERRY_SHARED int64_t record_offset(Position ring_pos, int32_t peer_index) const {
    return offset + ring_pos.slot * slot_bytes + peer_index * record_bytes;
  }
  FERRY_SHARED int64_t owner_flag(Position ring_pos) const {
    return int64_t{ring_pos.slot} * (num_peers + 1);
  }
  FERRY_SHARED int64_t peer_flag(Position ring_pos, int32_t peer_index) const {
    return owner_flag(ring_pos) + 1 + peer_index;
  }
};

}  // namespace ferry
