// The packet of a low-latency dispatch: a small batch's rows together with their routing, ready to be read.
// The same bytes lie in the sender's slot, or are pushed into the receivers' slots, or cross the network as
// one message.
#pragma once

#include "common/route_layout.hpp"
#include "common/wire.hpp"

namespace ferry {

/// The most tokens of a low-latency call. Beyond it high-throughput mode is faster: its steps overlap.
inline constexpr int32_t kMaxLowLatencyTokens = 512;
inline constexpr int32_t kMaxLowLatencyAlign = 1 << 16;

/// | MessageHead | indices | counts | masks | entries | records |
/// Only a message uses the first two, as in `RowMessage`. Elsewhere a token's record is at its own index.
/// Ranks and experts are numbered as in the group, so that every node reads the same lists.
struct Packet {
  struct alignas(8) Entry {
    int16_t expert;    ///< -1 for none.
    int16_t position;  ///< See `TopkEntry`.
    float weight;
  };

  int32_t tiles;
  int32_t counts_at;   ///< int32 [rank][experts_per_rank + 1]: see `SlotHead::count`.
  int32_t masks_at;    ///< uint32 [rank][tile]
  int32_t entries_at;  ///< [token][column]
  int32_t records_at;

  FERRY_SHARED Packet(const Shape& shape, int32_t tokens)
      : tiles(static_cast<int32_t>(ceil_div<uint32_t>(tokens, kTileTokens))),
        counts_at(RowMessage::head_bytes(tokens)),
        masks_at(counts_at + shape.ranks * (shape.experts_per_rank + 1) * 4),
        entries_at(aligned(masks_at + shape.ranks * tiles * 4, 32)),
        records_at(aligned(entries_at + tokens * shape.num_topk * 8, 128)) {}

  /// With an index past the last record, this is the size of the packet.
  FERRY_SHARED int64_t record_at(int32_t index, int64_t record_bytes) const {
    return records_at + index * record_bytes;
  }

 private:
  FERRY_SHARED static int32_t aligned(int32_t offset, int32_t unit) { return (offset + unit - 1) & -unit; }
};

/// What a block may keep in its scratch memory. It fits any GPU from Ampere on.
inline constexpr int32_t kScratchBytes = 96 << 10;

inline constexpr int32_t kMaxLowLatencyExperts = 4096;

/// A sender's scratch memory, in which it makes its lists.
struct ListScratch {
  static constexpr int32_t kMaxTopkEntries = 4096;
  static constexpr int32_t kMaxMasks = 2048;
  static constexpr int32_t kHistogramEntries = 16384;

  float weights[kMaxTopkEntries];
  int16_t experts[kMaxTopkEntries];
  int16_t numbers[kMaxTopkEntries];       ///< The experts, numbered by their ranks' positions.
  int16_t positions[kMaxTopkEntries];     ///< Within their segment.
  int32_t before[kMaxLowLatencyExperts];  ///< Top-k entries before the first segment.
  uint32_t masks[kMaxMasks];
  int16_t histogram[kHistogramEntries];  ///< [segment][expert]
};

/// A receiver's scratch memory, in which it lays out its output.
struct LayoutScratch {
  RouteTotals totals;
  int32_t tokens[kMaxRanks];
  int32_t counts[kMaxLowLatencyExperts + kMaxRanks];  ///< See `SlotHead::count`.
  int32_t first_rows[kMaxLowLatencyExperts];
  int32_t kept[kMaxLowLatencyExperts];
  Extent extents[kMaxLowLatencyExperts];
};
static_assert(sizeof(ListScratch) <= kScratchBytes && sizeof(LayoutScratch) <= kScratchBytes);

/// The most tokens in a packet, or -1 if the shape allows none. It also bounds the tasks of a low-latency
/// route.
inline int32_t max_packet_tokens(const Shape& shape) {
  constexpr int32_t kMaxTasks = 32768;
  if (shape.ranks * shape.experts_per_rank > kMaxLowLatencyExperts) return -1;
  return min(kMaxLowLatencyTokens,
             min(ListScratch::kMaxTopkEntries / shape.num_topk, kMaxTasks / shape.ranks));
}

}  // namespace ferry
