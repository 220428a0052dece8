// What crosses the network, and what the warps tell the proxy or the GPU-initiated transport that moves it.
//
// Two ranks on different nodes share a channel: a queue of messages each way, numbered from the start of the
// exchange. A message goes from one of the sender's outboxes to one of the receiver's inboxes, and the
// receiver hands the inbox back with a credit. So memory is bounded, whatever the batch.
#pragma once

#include "common/records.hpp"
#include "ferry/types.hpp"

namespace ferry {

/// One for each slot, so that a small packet waits only for that of the call that last had its slot. A large
/// packet of partials takes them all.
inline constexpr int32_t kOutboxes = kSlots;
/// A dispatch holds up to five at a time, so three more can be on their way.
inline constexpr int32_t kInboxes = 8;

/// Where calls may skip ranks, a packet is kept in its outbox until its credit comes, so that the node of a
/// silent relay can still fetch it. See kernels/internode/fetching.hpp.
inline constexpr int32_t kKeptOutboxes = kInboxes;

/// Names a message of a call's packet, in 10 bits. No rank is nearly so many calls ahead of another.
FERRY_SHARED constexpr uint16_t packet_id(uint64_t epoch, int32_t message) {
  return static_cast<uint16_t>((epoch * kOutboxes + message) % 1024);
}

/// The network buffer, which is the only memory that the NICs touch:
/// | scratch | a fetched piece from each rank, if packets are kept | outboxes and inboxes |
struct NetBufferLayout {
  /// A write that carries only a tag copies this many bytes, from the start of the scratch to the next.
  static constexpr int64_t kSignalBytes = 16;
  static constexpr int64_t kScratchBytes = 4096;

  int64_t message_bytes = 0;
  int32_t outboxes = kOutboxes;
  int64_t piece_bytes = 0;
  int64_t channels_offset = kScratchBytes;

  /// The pieces of all ranks take as much room as two messages.
  void keep_packets(int32_t ranks) {
    outboxes = kKeptOutboxes;
    piece_bytes = round_up(ceil_div<int64_t>(2 * message_bytes, ranks), 4096);
    channels_offset = piece_from(ranks);
  }
  FERRY_SHARED bool keeps_packets() const { return outboxes == kKeptOutboxes; }

  FERRY_SHARED int64_t outbox(int32_t channel, uint64_t message) const {
    return start_of(channel) + static_cast<int64_t>(message & (outboxes - 1)) * message_bytes;
  }
  FERRY_SHARED int64_t inbox(int32_t channel, uint64_t message) const {
    return start_of(channel) + static_cast<int64_t>(outboxes + message % kInboxes) * message_bytes;
  }
  FERRY_SHARED int64_t start_of(int32_t channel) const {
    return channels_offset + channel * message_bytes * (outboxes + kInboxes);
  }
  FERRY_SHARED int64_t piece_from(int32_t rank) const { return kScratchBytes + rank * piece_bytes; }
};

/// A request from a warp to the proxy. It travels as one word, so that a warp posts it with one store.
struct Command {
  enum Kind : uint8_t {
    kPut,      ///< Send the channel's next outbox.
    kCredit,   ///< The channel's oldest inbox is free.
    kPutKept,  ///< Like `kPut`, and keep it as `packet`.
    kFetch,    ///< Ask the rank `channel` for the piece number `bytes` of its `packet`.
  };

  uint32_t bytes;
  uint16_t channel;
  Kind kind;
  uint8_t phase;        ///< Of the ring, so that no entry has to be cleared.
  uint16_t packet = 0;  ///< See `packet_id`.

  static_assert(kMaxRanks <= 1024);
  FERRY_SHARED uint64_t word() const {
    return bytes | uint64_t{channel} << 32 | uint64_t{packet} << 42 | uint64_t{kind} << 52 |
           uint64_t{phase} << 56;
  }
  static Command from(uint64_t word) {
    return {static_cast<uint32_t>(word), static_cast<uint16_t>(word >> 32 & 1023),
            static_cast<Kind>(word >> 52 & 15), static_cast<uint8_t>(word >> 56),
            static_cast<uint16_t>(word >> 42 & 1023)};
  }
};

/// Host memory between a rank's warps and its proxy.
struct ProxyFifo {
  /// Each waiting command stands for an outbox, an inbox or a piece, so the ring cannot overflow.
  static constexpr uint64_t kCommands = 16384;
  static_assert(kCommands >= uint64_t{kMaxRanks} * (kOutboxes + kInboxes + 1));
  /// A bit beside a count: the hosts have found the channel's peer silent, and the count is final.
  static constexpr uint64_t kClosed = uint64_t{1} << 62;
  FERRY_SHARED static uint8_t phase_of(uint64_t command) { return (command / kCommands + 1) & 0xff; }

  // Written by the warps.
  uint64_t commands[kCommands];
  alignas(128) uint32_t asleep;  ///< The proxy's futex, which only a CPU rank can wake.
  uint64_t unpacked;             ///< If packets are kept: the rank will fetch none up to this epoch.

  // Written by the proxy.
  alignas(128) uint64_t arrived[kMaxRanks];  ///< [channel]: messages that are whole in their inbox.
  uint64_t delivered[kMaxRanks];             ///< [channel]: messages that have left their outbox for good.
  // If packets are kept.
  /// [channel]: like `delivered`, but so low that `kOutboxes` further messages overwrite no kept one. It is
  /// closed only once the peer's whole node is silent.
  uint64_t released[kMaxRanks];
  uint64_t pieces[kMaxRanks];  ///< [rank]: the fetched pieces that have arrived.
};

/// Without a proxy, the warps post the writes through a GPU-initiated transport, and peers tell each other
/// with signals. Each inbox has a word at the receiver that counts its messages, and one at the sender that
/// counts its credits. A word's next write is made only once the last has been seen, so no two can overtake
/// each other.
struct Signal {
  static constexpr int32_t kWordsPerChannel = 2 * kInboxes;
  /// One queue for each outbox, so that its puts can be awaited alone, and one so that credits need not wait.
  static constexpr int32_t kQueues = kOutboxes + 1;
  static_assert(kInboxes % kOutboxes == 0);

  int32_t word;
  uint64_t count;  ///< One more than the word held before.

  /// `channel` is as the word's owner numbers it.
  FERRY_SHARED static Signal arrival(int32_t channel, uint64_t message) {
    return {channel * kWordsPerChannel + static_cast<int32_t>(message % kInboxes), message / kInboxes + 1};
  }
  FERRY_SHARED static Signal credit(int32_t channel, uint64_t message) {
    const Signal same_inbox = arrival(channel, message);
    return {same_inbox.word + kInboxes, same_inbox.count};
  }

  FERRY_SHARED bool is_credit() const { return word % kWordsPerChannel >= kInboxes; }
  FERRY_SHARED int32_t queue() const { return is_credit() ? kOutboxes : word % kOutboxes; }
};

/// A message, as a GPU-initiated transport takes it.
struct PutDescriptor {
  int32_t rank;
  int32_t channel;  ///< At this end.
  const std::byte* from;
  int64_t to;  ///< In the memory that the GPU-initiated transport allocated for `rank`.
  int64_t bytes;
  Signal signal;
};

/// Counts of a channel's outgoing messages, for `flush`. It has nothing to do unless `delivered < wanted`.
struct Backlog {
  int32_t rank;
  int32_t channel;
  uint64_t delivered;
  uint64_t wanted;  ///< At most `posted`.
  uint64_t posted;
};

/// The first bytes of every message.
struct alignas(16) MessageHeader {
  uint64_t signature;
  uint64_t epoch;
  int32_t tokens;      ///< In the whole batch of the rank whose tokens the message is about.
  int32_t records;     ///< Rows or top-k entries.
  int16_t head_bytes;  ///< Of this message header, and of the index that may follow it.
  int16_t messages;    ///< In the whole packet, or 1.
  int32_t bytes;       ///< Of the whole message.
};

/// How a call cuts a rank's tokens into chunks, of one message each. An empty batch has one empty chunk, so
/// that a peer that made another call is still detected.
struct Chunks {
  static constexpr int32_t kMaxChunkTokens = 4096;

  int32_t tokens = 0;

  FERRY_SHARED int32_t count(int32_t batch) const { return max(1, ceil_div(batch, tokens)); }
  FERRY_SHARED int32_t length(int32_t batch, int32_t chunk) const {
    return min(tokens, batch - chunk * tokens);
  }
};

/// The start of a message, which all warps read or write. A GPU makes its accesses to one line of host
/// memory one after another, so the warps use a copy in the window, and one of them moves it whole.
struct MessageHead {
  MessageHeader header;
  uint16_t indices[Chunks::kMaxChunkTokens + 48];  ///< With room to end on a cache line.
};

/// A message of rows: | MessageHeader | each token's index among the records | records |
/// The index lets warps pack in any order, and the receiver need not know the sender's routing.
struct RowMessage {
  static constexpr uint16_t kNoRecord = 0xffff;

  Chunks chunks;
  int64_t record_bytes = 0;

  static constexpr RowMessage make(int64_t message_bytes, int64_t record_bytes) {
    const int64_t stride = round_up(record_bytes, 16);
    const int64_t fit = (message_bytes - head_bytes(0) - 128) / (stride + 2);
    return {{static_cast<int32_t>(min<int64_t>(fit, Chunks::kMaxChunkTokens))}, stride};
  }

  FERRY_SHARED static constexpr int32_t head_bytes(int32_t length) {
    return (int32_t{sizeof(MessageHeader)} + length * 2 + 127) & -128;
  }
  FERRY_SHARED static const uint16_t* indices_in(const std::byte* message) {
    return reinterpret_cast<const uint16_t*>(message + sizeof(MessageHeader));
  }
  /// `length` is the chunk's. With an index past the last record, this is the size of the message.
  FERRY_SHARED int64_t offset_of(int32_t length, int32_t index) const {
    return head_bytes(length) + index * record_bytes;
  }
};

/// How a low-latency combine cuts a packet into messages. The packet's index has an entry for each token of
/// each rank of the receiving node, and each message is a `RowMessage` for a chunk of those entries.
struct PartialPackets {
  /// A whole call sends packets unasked only up to this many tokens. With more, summing over the node first
  /// saves more time than its steps take: over tcp, 7% at 16 tokens and half at 128.
  static constexpr int32_t kWholeCallTokens = 8;

  int32_t entries = 1;  ///< How many one message holds, whatever the routing.
  /// A packet may have several messages if no rank has more tokens. Every relay then has room for them.
  int32_t chunked_tokens = 0;
  /// This rank falls back if any has more tokens. Unlike the others, it may differ between ranks.
  int32_t own_tokens = kMaxTokens;

  /// `max_tokens` is that of any rank, and `length` that of the index.
  FERRY_SHARED Chunks chunks(int32_t max_tokens, int32_t length) const {
    if (max_tokens > chunked_tokens || length <= entries) return {Chunks::kMaxChunkTokens};
    return {ceil_div(length, min(kOutboxes, ceil_div(length, entries)))};
  }
};

/// If relays forward partials: the columns for which a token has records in a message. Those records are
/// adjacent, and this follows the row of the first.
struct alignas(16) ColumnSet {
  uint32_t low;
  uint32_t high;

  FERRY_SHARED void add(int32_t column) { (column < 32 ? low : high) |= 1U << column % 32; }
  FERRY_SHARED bool has(int32_t column) const { return ((column < 32 ? low : high) >> column % 32 & 1) != 0; }
  FERRY_SHARED int32_t before(int32_t column) const {
    return column < 32 ? count_bits(low & bits_below(column))
                       : count_bits(low) + count_bits(high & bits_below(column - 32));
  }
};
static_assert(kMaxTopk <= 64);

/// One round of a source's routing, for one node: | MessageHeader | counts | each token's run | entries |
/// The counts are of the whole batch: for each rank of the node, one per expert and then its tokens.
struct ListMessage {
  struct alignas(8) Run {
    int32_t first;
    int32_t count;
  };
  struct alignas(16) Entry {
    TopkEntry topk_entry;  ///< With the expert as the receiving node numbers it.
    float weight;
  };

  int32_t counts = 0;
  int32_t length = 0;  ///< Tokens.

  FERRY_SHARED static int32_t* counts_in(std::byte* message) {
    return at_offset<int32_t>(message, sizeof(MessageHeader));
  }
  FERRY_SHARED Run* runs_in(std::byte* message) const { return at_offset<Run>(message, runs_offset()); }
  FERRY_SHARED Entry* entries_in(std::byte* message) const { return at_offset<Entry>(message, bytes(0)); }
  FERRY_SHARED constexpr int64_t bytes(int64_t entries) const {
    return round_up(runs_offset() + length * int64_t{sizeof(Run)}, 16) + entries * int64_t{sizeof(Entry)};
  }

 private:
  FERRY_SHARED constexpr int64_t runs_offset() const {
    return round_up(int64_t{sizeof(MessageHeader)} + counts * int64_t{4}, 16);
  }
};

}  // namespace ferry
