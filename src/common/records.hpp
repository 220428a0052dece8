// The small structs that planning produces and that ranks send each other, and the formats of sequence
// numbers and error words.
#pragma once

#include "common/portable.hpp"
#include "common/signature.hpp"

namespace ferry {

/// Calls take the slots of a window in turn, so a call starts while peers still read those before it.
inline constexpr int32_t kSlots = 4;

/// Tokens are planned in tiles, so that one word says which of them go to a rank.
inline constexpr int32_t kTileTokens = 32;

/// One expert that a token selected. A token's top-k entries are kept sorted by rank, then column, which is
/// the order of its sum.
struct alignas(8) TopkEntry {
  int32_t position;  ///< Its index among the rows that the token's rank sends to the same bin.
  int16_t expert;
  int16_t column;
};

/// One output row of a token, on the expert's rank.
struct alignas(8) Target {
  int32_t row;
  int32_t column;  ///< See `Shape::local_column`.
};

/// The work for one token of one source on the expert's rank: a scatter in dispatch, and a reduce in combine.
/// It has 16 bytes, so that a lane fetches it with one load.
struct alignas(16) Task {
  static constexpr int16_t kHole = -1;  ///< As the source: there is nothing to do.

  int32_t token;
  int16_t source;
  uint8_t peer_index;  ///< See `Shape::peer_index`.
  uint8_t shared;      ///< For a token of this rank: whether any other rank takes it.
  int32_t first;       ///< The row if there is only one, else an index into the route's targets.
  int16_t count;
  int16_t column;  ///< Of the only row. In the rank layout, the last column with an expert on this rank.
};
static_assert(sizeof(Task) == 16);

/// The sequence number that is written to a flag. It is never 0, and no two uses of a flag share one, so
/// flags are never cleared. `step` is a phase of a ring or a round, and is below `kMaxTokens`.
FERRY_SHARED constexpr uint64_t sequence(uint64_t epoch, int32_t step = 0) {
  return epoch << 25 | (static_cast<uint64_t>(step) + 1);
}

/// A sequence number keeps the low 39 bits of its epoch, so two are compared only through their difference.
FERRY_SHARED constexpr bool is_of(uint64_t sequence, uint64_t epoch) {
  return (sequence - (epoch << 25)) >> 25 == 0;
}
constexpr bool is_of_later_call(uint64_t sequence, uint64_t other) {
  return other == 0 || static_cast<int64_t>((sequence >> 25 << 25) - (other >> 25 << 25)) > 0;
}
/// Whether it is `expected`, or that of a later step of the same call.
FERRY_SHARED constexpr bool has_reached(uint64_t sequence, uint64_t expected) {
  return (sequence ^ expected) >> 25 == 0 && sequence >= expected;
}
FERRY_SHARED constexpr int32_t step_of(uint64_t sequence) {
  return static_cast<int32_t>(sequence & 0x1ffffff) - 1;
}

/// Every rank sends one to every rank at the start of a call. Its sequence number carries the tokens of a
/// packet that is ready to be read, or one of the two constants. The call is low-latency only if every rank
/// has a packet ready.
struct alignas(16) CallHeader {
  static constexpr int32_t kHighThroughput = -2;  ///< In a new dispatch, the sender's counts have arrived.
  static constexpr int32_t kFallBack = -1;
  // Bits beside a number of tokens, within one node.
  static constexpr int32_t kTagged = 1 << 16;  ///< No fence came before the header, and all data is tagged.
  static constexpr int32_t kDirect = 1 << 17;  ///< Nor before this one, and `DirectRows` follow.
  /// The sender has dropped rows, or has weights on rows by rank that are read in place. No fast path serves
  /// that.
  static constexpr int32_t kUnusual = 1 << 18;
  static constexpr int32_t kSplit = 1 << 19;    ///< In a combine: the receive half is another kernel.
  static constexpr int32_t kInPlace = 1 << 20;  ///< In a combine: peers read the sender's rows in place.

  FERRY_SHARED static uint64_t sequence_for(uint64_t epoch, int32_t ready_tokens) {
    return ferry::sequence(epoch, ready_tokens - kHighThroughput);
  }
  FERRY_SHARED static int32_t ready_tokens_in(uint64_t sequence) {
    return step_of(sequence) + kHighThroughput;
  }

  FERRY_SHARED bool has(int32_t bit) const {
    return ready_tokens_in(sequence) >= 0 && (ready_tokens_in(sequence) & bit) != 0;
  }

  // They are written and read as one atomic access.
  uint64_t signature;  ///< See signature.hpp.
  uint64_t sequence;
};

/// Which rows of an output exist.
struct RowLimit {
  int32_t rows;
  int32_t expert_rows;  ///< In the masked layout, each expert's; else 0.

  /// The first row that does not exist for this local expert. Rows from there on are dropped.
  FERRY_SHARED int32_t of(int32_t expert) const {
    return expert_rows > 0 ? (expert + 1) * expert_rows : rows;
  }
};

/// Tells a token's rank where the sender keeps its rows. It travels with the first row of each bin.
struct RowOffsets {
  static constexpr int64_t kNotDirect = -1;

  uint64_t sequence;
  int64_t direct_offset;  ///< Of the rows in the sender's window, if they are to be read in place.
  int64_t direct_stride;
  int64_t weights_offset;  ///< Of those rows' weights, or 0.
  RowLimit limit;
  bool dropped;  ///< Whether any row is beyond the limit.
};

/// Takes the place of `RowOffsets` for one bin, if all of the sender's rows are read in place and have no
/// weights. Earlier kernels wrote the rows, and this is one atomic access that shows its own arrival, so the
/// call needs no fence.
struct alignas(16) DirectRows {
  static constexpr int32_t kMaxBins = 2048;  ///< Of all ranks together.
  static constexpr int64_t kMaxStride = 1 << 24;

  int64_t offset;     ///< In the sender's window, of the first row from the receiver.
  uint64_t sequence;  ///< Its step is the stride.

  FERRY_SHARED const std::byte* row(const std::byte* window, int32_t position) const {
    return window + offset + int64_t{position} * step_of(sequence);
  }
};

enum class Failure : uint8_t {
  kTimeout = 1,  ///< The suspected ranks were waited for in vain.
  kMismatch,     ///< The suspected ranks made another call.
  kTooManyRows,  ///< The reporter would receive more than `kMaxRows`.
  kStalled,      ///< Some of the reporter's own warps never ran.
  kCorrupt,      ///< A message from the suspected rank held a length or an index out of range.
  kNetwork,      ///< The reporter's transport failed, in a write to the suspected rank if there is one.
  kUnready,      ///< The reporter waited in vain for an expert's signal.
  kInterrupted,  ///< The reporter's host gave up its calls.
  kRegrouping,   ///< The reporter is waiting to regroup, and will not make this call.
  kSkipped,      ///< The suspected ranks are being skipped, and this call cannot do without them.
  kStale,        ///< The reporter replayed a graph whose windows have been released or replaced.
};

/// The first rank to fail writes an error word to every rank of its node.
FERRY_SHARED constexpr uint64_t make_error_word(Failure failure, int32_t reporter) {
  return static_cast<uint64_t>(reporter) << 8 | static_cast<uint64_t>(failure);
}
constexpr bool is_failure(uint64_t value) { return value >= 1 && value <= static_cast<int>(Failure::kStale); }
FERRY_SHARED constexpr Failure failure_of(uint64_t error_word) {
  return static_cast<Failure>(error_word & 0xff);
}
FERRY_SHARED constexpr int reporter_of(uint64_t error_word) {
  return static_cast<int>(error_word >> 8 & 0xffffff);
}

/// An abort word is an error word from the host, together with one suspect or -1.
constexpr uint64_t make_abort_word(uint64_t error_word, int32_t suspect) {
  return static_cast<uint64_t>(suspect + 1) << 32 | error_word;
}
FERRY_SHARED constexpr uint64_t error_word_in(uint64_t abort_word) { return abort_word & 0xffffffff; }
FERRY_SHARED constexpr int32_t suspect_in(uint64_t abort_word) {
  return static_cast<int32_t>(abort_word >> 32) - 1;
}

}  // namespace ferry
