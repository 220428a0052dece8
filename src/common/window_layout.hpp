// What lies where in a window. Equal on all ranks of a node up to the factors. The harbour and the wire
// serve other nodes: see cluster.hpp and wire.hpp.
//
//   | Control | slots | harbour | factors for each slot | direct pool | wire |
//   a slot: | SlotHead | flags | data |        the data of a call: | lists | ring |, or parcels
#pragma once

#include "common/cluster.hpp"
#include "common/records.hpp"
#include "common/shape.hpp"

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

/// What the workers add up for `Stats`.
struct Tallies {
  static constexpr int32_t kLinkWords = 256;

  uint64_t link_bytes[kLinkWords];  ///< To be summed; one word would be fought over.
  uint64_t wait_ns[kMaxRanks];      ///< By rank in the group.
  uint64_t expert_rows[kMaxExperts];
};

/// The ranks that are excluded. Written when the window is made.
struct Absences {
  uint64_t any;
  bool at[kMaxRanks];  ///< By position.
};

/// Only this rank's workers touch it. Each contended word has a cache line.
struct State {
  /// For eager calls and for captured ones, since a graph may be replayed between two halves.
  static constexpr int32_t kReceipts = 2 * kSlots;

  /// Calls that have ended or been sent. On the device, so that a graph replay advances it.
  uint64_t epoch;
  uint64_t failed;
  uint64_t receipts[kReceipts];  ///< The epochs of split calls.
  uint64_t unlanded[kSlots];     ///< The epoch of a call whose guests' parcels are still to be landed.
  uint64_t bad_calls;
  uint64_t global_scales[kSlots];  ///< How each changed its call's form: see signature.hpp.
  // Each holds the epoch of the last call that it applied to, so none is cleared.
  uint64_t unexpected;  ///< This rank's ids did not give `PlanCall::expected_ranks`.
  uint64_t flagged;     ///< Some rank set `Signature::kFlag`.
  uint64_t overflowed;  ///< Some rank set `Signature::kOverflow`. The mark lies below the epoch.
  Absences absences;
  uint64_t decided;                 ///< The epoch for which `skipped` was last brought up to date.
  uint64_t skipped[kMaxNodeRanks];  ///< What all workers of that call take `Control::to_skip` to be.
  alignas(kLineBytes) Tallies tallies;
  uint64_t awaited_since[kMaxRanks];  ///< By position: when a worker first missed its greeting, or 0.
  // The last worker of a step zeroes these for the next.
  alignas(kLineBytes) uint64_t tickets;
  alignas(kLineBytes) uint64_t arrivals;
  alignas(kLineBytes) uint64_t senders;
  alignas(kLineBytes) uint64_t exits;
  alignas(kLineBytes) uint64_t closers[kRoundLag];
  uint64_t bad_ids;
  BadId bad_id;
  /// Choices per expert in each segment of this rank's tokens.
  alignas(kLineBytes) int32_t histogram[kHistogramEntries];
};

struct Control {
  uint64_t done[kSlots][kMaxNodeRanks];    ///< The last epoch that each rank completed in the slot.
  uint64_t closed[kSlots][kMaxNodeRanks];  ///< The stamp of the last round that each rank closed.
  uint64_t accused[kMaxRanks];             ///< By rank in the group.
  // See skipping.hpp.
  uint64_t to_skip[kMaxNodeRanks];  ///< This rank's own entry says that the others skip it.
  uint64_t held_up[kMaxNodeRanks];  ///< The last epoch in which each rank waited long.
  alignas(kLineBytes) uint64_t notice;
  uint64_t any_to_skip;
  alignas(kLineBytes) uint32_t asleep;  ///< A CPU rank's futex.
  State state;
};

/// Entry r of each array is written by rank r alone, or by its relay.
struct SlotHead {
  Greeting greetings[kMaxRanks];
  Placement placements[kMaxNodeRanks];
  uint64_t lists_written[kMaxNodeRanks];
  uint64_t lists_read[kMaxNodeRanks];
  int32_t counts[kMaxBins + kMaxRanks];
  int32_t first_rows[kMaxBins];  ///< [bin]: where this rank's rows start on the bin's rank.

  /// How often a source chose a local expert; at `experts_per_rank`, how many of its tokens it sends here.
  FERRY_SHARED int32_t& count(const Shape& shape, int32_t source, int32_t index) {
    return counts[shape.count_index(source, index)];
  }
};

struct WindowLayout {
  static constexpr int64_t kControlBytes = round_up(sizeof(Control), 4096);
  /// A NIC registers whole pages, of the GPU or of any host.
  static constexpr int64_t kPageBytes = 64 << 10;
  static constexpr int64_t kHeadBytes = round_up(sizeof(SlotHead), 4096);
  /// Room for 9 flags a token when rows are 4.5 KB or more; shorter rows use less of the data.
  static constexpr int64_t kDataBytesPerFlag = 512;
  static constexpr int64_t kLeastFlags = 8192;
  /// Room for a factor per row of the direct pool when rows are 256 bytes or more.
  static constexpr int64_t kDirectBytesPerFactor = 256;

  int64_t flags = 0;
  int64_t data_bytes = 0;
  int64_t factors = 0;
  int64_t direct_bytes = 0;
  int64_t harbour_bytes = 0;
  int64_t wire_bytes = 0;  ///< 0 if the wire is in host memory.

  static constexpr WindowLayout with_data(int64_t data_bytes, int64_t direct_bytes = 0) {
    return {kLeastFlags + data_bytes / kDataBytesPerFlag, data_bytes, direct_bytes / kDirectBytesPerFactor,
            direct_bytes};
  }

  /// The largest layout whose slots end within `window_bytes`.
  static constexpr WindowLayout within(int64_t window_bytes, int64_t direct_bytes) {
    const int64_t spare = window_bytes - with_data(0).harbour_offset();
    const int64_t step = with_data(kDataUnit).harbour_offset() - with_data(0).harbour_offset();
    return with_data(spare / step * kDataUnit, direct_bytes);
  }

  /// The smallest window with `data_bytes` in each slot.
  static constexpr int64_t window_bytes_with(int64_t data_bytes) {
    return with_data(round_up(data_bytes, kDataUnit)).harbour_offset();
  }

  FERRY_SHARED constexpr int64_t data_offset() const { return kHeadBytes + flags * 8; }
  FERRY_SHARED constexpr int64_t slot_offset(int64_t slot) const {
    return kControlBytes + slot * (data_offset() + data_bytes);
  }
  FERRY_SHARED constexpr int64_t harbour_offset() const { return slot_offset(kSlots); }
  FERRY_SHARED constexpr int64_t factors_offset(int64_t slot) const {
    return harbour_offset() + harbour_bytes + slot * factors * 4;
  }
  constexpr int64_t direct_offset() const { return round_up(factors_offset(kSlots), 4096); }
  constexpr int64_t wire_offset() const { return round_up(direct_offset() + direct_bytes, kPageBytes); }
  constexpr int64_t total_bytes() const {
    return wire_bytes > 0 ? wire_offset() + wire_bytes : direct_offset() + direct_bytes;
  }

 private:
  /// Keeps the data of every slot aligned to a cache line.
  static constexpr int64_t kDataUnit = kDataBytesPerFlag * kLineBytes / 8;
};

/// Which of a token's sorted choices are on one rank.
struct alignas(4) Span {
  int16_t begin;
  int16_t end;
};

/// One round of a source's routing, as it lies in the source's slot.
struct Lists {
  Choice* choices;  ///< [token][width]
  float* weights;   ///< [token][width], in the order of `choices`
  Span* spans;      ///< [rank of the node][token], set where the token goes to the rank
  uint32_t* masks;  ///< [source][block]: the tokens that each source sends to the slot's owner
  int32_t* totals;  ///< [block]: jobs of the slot's owner
};

struct ListLayout {
  static constexpr int64_t kMostBlocks = 256;
  /// Lists take this share of a slot at most, unless a single block needs more.
  static constexpr int64_t kShare = 16;

  int32_t blocks = 0;  ///< Per round.
  int64_t bytes = 0;

  static constexpr int64_t block_bytes(const Shape& shape) {
    return kBlockTokens * (shape.width * int64_t{12} + shape.node_ranks * int64_t{4}) +
           shape.ranks * int64_t{4} + 4;
  }
  static constexpr ListLayout make(const Shape& shape, int64_t data_bytes,
                                   int64_t most_blocks = kMostBlocks) {
    const int64_t blocks = greater<int64_t>(1, lesser(most_blocks, data_bytes / kShare / block_bytes(shape)));
    return {static_cast<int32_t>(blocks), round_up(blocks * block_bytes(shape), kLineBytes)};
  }

  FERRY_SHARED int32_t tokens() const { return blocks * kBlockTokens; }
  FERRY_SHARED Lists in(std::byte* data, const Shape& shape) const {
    const int64_t entries = int64_t{tokens()} * shape.width;
    const int64_t masks = entries * 12 + int64_t{tokens()} * shape.node_ranks * 4;
    return {at_offset<Choice>(data, 0), at_offset<float>(data, entries * 8),
            at_offset<Span>(data, entries * 12), at_offset<uint32_t>(data, masks),
            at_offset<int32_t>(data, masks + int64_t{shape.ranks} * blocks * 4)};
  }
};

/// A rank's tokens pass through the ring in its own slot: token t takes place t % places, on lap
/// t / places. A place holds one record in dispatch, and one for each seat in combine. It has a flag
/// that its owner writes, and one for each seat.
struct Ring {
  /// With fewer, the producer could not lead the consumer.
  static constexpr int32_t kLeastPlaces = 2;

  int32_t places = 0;
  int32_t seats = 0;
  int64_t offset = 0;  ///< In the slot's data.
  int64_t record_bytes = 0;
  int64_t place_bytes = 0;

  static constexpr Ring make(const WindowLayout& layout, int64_t offset, int32_t seats, int64_t record_bytes,
                             int32_t records_per_place) {
    const int64_t stride = round_up(record_bytes, kLineBytes);
    const int64_t fit = greater<int64_t>(0, layout.data_bytes - offset) / (stride * records_per_place);
    const int64_t places = lesser(lesser(fit, layout.flags / (seats + 1)), kMaxTokens);
    return {static_cast<int32_t>(places), seats, offset, stride, stride * records_per_place};
  }

  struct Spot {
    int32_t place;
    int32_t lap;
  };
  FERRY_SHARED Spot spot(int32_t token) const { return {token % places, token / places}; }
  FERRY_SHARED int64_t record_offset(Spot spot, int32_t seat) const {
    return offset + spot.place * place_bytes + seat * record_bytes;
  }
  FERRY_SHARED int64_t owner_flag(Spot spot) const { return int64_t{spot.place} * (seats + 1); }
  FERRY_SHARED int64_t seat_flag(Spot spot, int32_t seat) const { return owner_flag(spot) + 1 + seat; }
};

}  // namespace ferry
