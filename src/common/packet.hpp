// What a rank sends in a low-latency dispatch: a summary for each rank, and a packet with its tokens.
//
// The summaries are always pushed to the ranks of the node, as tagged data. So are the tokens of a batch that
// is small enough: see tagged.hpp. Otherwise the packet lies in the sender's slot, or is pushed into the
// receivers' slots on a slow link. To another node it travels as one message, with the summaries inside.
#pragma once

#include "common/formats.hpp"
#include "common/route_layout.hpp"
#include "common/wire.hpp"

namespace ferry {

/// The most tokens of a low-latency call. Beyond it the rings, which overlap the steps, are faster.
inline constexpr int32_t kMaxLowLatencyTokens = 512;
/// The same in an exchange that is sized for more, so that its rows travel between the halves.
inline constexpr int32_t kMaxSizedTokens = 1024;
inline constexpr int32_t kMaxLowLatencyAlign = 1 << 16;
inline constexpr int32_t kMaxLowLatencyExperts = 4096;
inline constexpr int32_t kMaxLowLatencyLocalExperts = 2048;

/// What one rank must know of a source's batch to lay out its output, as 32-bit words:
/// | the counts, as in `SlotHead::count` | the batch | the signature | a mask of the tokens that come, for
/// each tile |
struct Summary {
  /// Beside the source's number of tokens in its batch word: they come tagged.
  static constexpr int32_t kTagged = 1 << 16;
  /// For all ranks' summaries together, in any shape that `max_packet_tokens` allows.
  static constexpr int32_t kMaxWords = 10240;

  int32_t words = 0;  ///< A multiple of 3, so that it fills whole `Tagged` units.

  static constexpr Summary make(const Shape& shape, int32_t max_tokens) {
    return {static_cast<int32_t>(round_up(masks_at(shape) + ceil_div(max(max_tokens, 0), kTileTokens), 3))};
  }
  FERRY_SHARED static constexpr int32_t batch_at(const Shape& shape) { return shape.experts_per_rank + 1; }
  FERRY_SHARED static constexpr int32_t signature_at(const Shape& shape) {
    return shape.experts_per_rank + 2;
  }
  FERRY_SHARED static constexpr int32_t masks_at(const Shape& shape) { return shape.experts_per_rank + 3; }
  /// Enough of a signature to trust a summary before its sender's header has come.
  FERRY_SHARED static int32_t word_for(uint64_t signature) {
    return static_cast<int32_t>(signature * 0x9e3779b97f4a7c15 >> 32);
  }
  FERRY_SHARED int32_t units() const { return static_cast<int32_t>(static_cast<uint32_t>(words) / 3); }
};

/// | MessageHeader | indices | summaries | entries | records |
/// Only a message has the first three; see `RowMessage` for the indices. Elsewhere a token's record is at the
/// token's own index. Ranks and experts are numbered as in the group, so that every node reads the same
/// packet.
struct Packet {
  struct alignas(8) Entry {
    int16_t expert;    ///< -1 for none.
    int16_t position;  ///< See `TopkEntry`. By rank within one node, a packet's may be left 0.
    float weight;

    FERRY_SHARED Tagged tagged(uint32_t tag) const {
      return {{static_cast<uint32_t>(expert), static_cast<uint32_t>(position), bits_of(weight)}, tag};
    }
    FERRY_SHARED static Entry in(const Tagged& unit) {
      return {static_cast<int16_t>(unit.words[0]), static_cast<int16_t>(unit.words[1]),
              float_of(unit.words[2])};
    }
  };

  int32_t summaries_at = 0;  ///< [rank]
  int32_t entries_at = 0;    ///< [token][column]
  int32_t records_at;

  FERRY_SHARED Packet(const Shape& shape, Summary summary, int32_t tokens, bool across) {
    if (across) {
      summaries_at = RowMessage::head_bytes(tokens);
      entries_at = aligned(summaries_at + shape.ranks * summary.words * 4, 32);
    }
    records_at = aligned(entries_at + tokens * shape.num_topk * 8, 128);
  }

  /// With an index past the last record, this is the size of the packet.
  FERRY_SHARED int64_t record_at(int32_t index, int64_t record_bytes) const {
    return records_at + index * record_bytes;
  }

 private:
  FERRY_SHARED static int32_t aligned(int32_t offset, int32_t unit) { return (offset + unit - 1) & -unit; }
};

/// A low-latency route has a task for each token of each source. As in high-throughput mode, the rank at `me`
/// starts a token's sources after itself.
FERRY_SHARED int32_t source_in_turn(const Shape& shape, int32_t me, int32_t turn) {
  return turn + me + 1 - (turn + me + 1 >= shape.ranks ? shape.ranks : 0);
}
FERRY_SHARED int32_t task_index(const Shape& shape, int32_t me, int32_t source, int32_t token) {
  return token * shape.ranks + source - me - 1 + (source <= me ? shape.ranks : 0);
}

/// What a block may keep in its scratch memory. It fits any GPU from Ampere on.
inline constexpr int32_t kScratchBytes = 96 << 10;

/// The scratch memory in which a sender plans its batch.
struct PlanScratch {
  static constexpr int32_t kMaxTopkEntries = 8192;
  static constexpr int32_t kHistogramEntries = kMaxLowLatencyExperts;

  int32_t summaries[Summary::kMaxWords];  ///< By rank in the group.
  // Across nodes one block plans alone, so nothing comes before its share.
  union {
    int32_t before[kMaxLowLatencyExperts];  ///< Each expert's top-k entries before the first segment.
    int16_t numbers[kMaxTopkEntries];       ///< Across nodes: the experts as this node's warps number them.
  };
  int16_t histogram[kHistogramEntries];  ///< [segment][expert]
  int16_t experts[kMaxTopkEntries];
  int16_t positions[kMaxTopkEntries];  ///< Within their segment.
};

/// The scratch memory in which a receiver lays out its output.
struct LayoutScratch {
  RouteTotals totals;
  /// On the fast path: the tokens that come here from the sources before each, and at the end from all.
  int32_t tokens_before[kMaxNodeRanks + 1];
  int32_t summaries[Summary::kMaxWords];  ///< By the source's position.
  int32_t first_rows[kMaxLowLatencyExperts];
  int32_t kept[kMaxLowLatencyLocalExperts];
  Extent extents[kMaxLowLatencyLocalExperts];
};
static_assert(sizeof(PlanScratch) <= kScratchBytes && sizeof(LayoutScratch) <= kScratchBytes);

/// The most tokens in a packet, or -1 if the shape allows none. A low-latency route has a task for that many
/// tokens of every rank, so among many ranks it is no more than the `sized_tokens` of the exchange.
inline int32_t max_packet_tokens(const Shape& shape, int32_t sized_tokens = 0) {
  constexpr int32_t kUsualTasks = 32768;
  if (shape.ranks * shape.experts_per_rank > kMaxLowLatencyExperts ||
      shape.experts_per_rank > kMaxLowLatencyLocalExperts) {
    return -1;
  }
  const int32_t wanted = max(sized_tokens, min(kMaxLowLatencyTokens, kUsualTasks / shape.ranks));
  const int32_t tiles = Summary::kMaxWords / shape.ranks / 3 * 3 - Summary::masks_at(shape);
  return min(wanted, min(PlanScratch::kMaxTopkEntries / shape.num_topk, tiles * kTileTokens));
}

}  // namespace ferry
