// The records of a plan, and those that ranks send each other.
#pragma once

#include "common/portable.hpp"
#include "common/signature.hpp"

namespace ferry {

/// Calls take the slots of a window in turn, so a call starts while peers still read those before it.
inline constexpr int32_t kSlots = 4;

/// Tokens are planned in blocks, so that one word says which of them go to a rank.
inline constexpr int32_t kBlockTokens = 32;

/// One expert that a token selected. A token's choices are kept sorted by rank, then column, which is
/// the order of its sum.
struct alignas(8) Choice {
  int32_t position;  ///< Among the rows that the token's rank sends to the same bin.
  int16_t expert;
  int16_t column;
};

/// One output row of a token, on the expert's rank.
struct alignas(8) Target {
  int32_t row;
  int32_t column;  ///< See `Shape::local_column`.
};

/// One token of one source, as the expert's rank sees it: a fan-out in dispatch, a fan-in in combine.
/// 16 bytes, so that a lane fetches it with one load.
struct alignas(16) Job {
  static constexpr int16_t kHole = -1;  ///< As the source: there is nothing to do.

  int32_t token;
  int16_t source;
  uint8_t seat;    ///< See `Shape::seat`.
  uint8_t shared;  ///< For a token of this rank: whether any other rank takes it.
  int32_t first;   ///< The row if there is only one, else an index into the route's targets.
  int16_t count;
  int16_t column;  ///< Of the only row. In the rank layout, the last that chose this rank.
};
static_assert(sizeof(Job) == 16);

/// The value of a flag. No two uses of a flag share one, so flags are never cleared, and none is 0.
/// A step is a lap of a ring or a round of lists; there are fewer than `kMaxTokens`.
FERRY_SHARED constexpr uint64_t stamp(uint64_t epoch, int32_t step = 0) {
  return epoch << 25 | (static_cast<uint64_t>(step) + 1);
}

/// A stamp keeps the low 39 bits of its epoch, so two are compared only through their difference.
FERRY_SHARED constexpr bool is_of(uint64_t stamp, uint64_t epoch) {
  return (stamp - (epoch << 25)) >> 25 == 0;
}
constexpr bool is_of_later_call(uint64_t stamp, uint64_t other) {
  return other == 0 || static_cast<int64_t>((stamp >> 25 << 25) - (other >> 25 << 25)) > 0;
}
/// Whether it is `least`, or that of a later step of the same call.
FERRY_SHARED constexpr bool has_reached(uint64_t stamp, uint64_t least) {
  return (stamp ^ least) >> 25 == 0 && stamp >= least;
}
FERRY_SHARED constexpr int32_t step_of(uint64_t stamp) { return static_cast<int32_t>(stamp & 0x1ffffff) - 1; }

/// Opens every call, from each rank to each rank. It makes an offer: the tokens of a parcel that is ready to
/// be read, or one of these two. Unless all ranks offer a parcel, the call streams.
struct Greeting {
  static constexpr int32_t kStreaming = -2;  ///< In a new dispatch, the sender's counts are in.
  static constexpr int32_t kDeclined = -1;

  FERRY_SHARED static uint64_t stamp_for(uint64_t epoch, int32_t offer) {
    return ferry::stamp(epoch, offer - kStreaming);
  }
  FERRY_SHARED static int32_t offer_in(uint64_t stamp) { return step_of(stamp) + kStreaming; }

  uint64_t stamp;
  uint64_t signature;  ///< See signature.hpp.
  int32_t tokens;      ///< In a new dispatch: how many tokens the sender has.
};

/// Which rows of an output exist.
struct RowLimit {
  int32_t rows;
  int32_t expert_rows;  ///< In the masked layout, each expert's; else 0.

  /// A row of this local expert is dropped unless it comes before this one.
  FERRY_SHARED int32_t of(int32_t expert) const {
    return expert_rows > 0 ? (expert + 1) * expert_rows : rows;
  }
};

/// Tells a token's rank where the sender keeps its rows. It travels with the first row of each bin.
struct Placement {
  static constexpr int64_t kStaged = -1;

  uint64_t stamp;
  int64_t direct_offset;  ///< Of the rows in the sender's window, if they are to be read in place.
  int64_t direct_stride;
  int64_t factors_offset;  ///< Of those rows' weights, or 0.
  RowLimit limit;
  bool dropped;  ///< Whether any row is beyond the limit.
};

enum class Failure : uint8_t {
  kSilent = 1,   ///< The accused ranks were waited for in vain.
  kMismatch,     ///< The accused ranks made another call.
  kTooManyRows,  ///< The reporter would receive more than `kMaxRows`.
  kStalled,      ///< Some of the reporter's own workers never ran.
  kCorrupt,      ///< A message from the accused rank held a length or an index out of range.
  kNetwork,      ///< The reporter's transport failed, in a write to the accused rank if there is one.
  kUnready,      ///< The reporter waited in vain for an expert's signal.
  kInterrupted,  ///< The reporter's host gave up its calls.
  kRegrouping,   ///< The reporter is waiting to regroup, and will not make this call.
  kSkipped,      ///< The accused ranks are being skipped, and this call cannot do without them.
  kStale,        ///< The reporter replayed a graph whose windows have been released or replaced.
};

/// The first rank to fail leaves a notice with every rank.
FERRY_SHARED constexpr uint64_t make_notice(Failure failure, int32_t reporter) {
  return static_cast<uint64_t>(reporter) << 8 | static_cast<uint64_t>(failure);
}
constexpr bool is_failure(uint64_t value) { return value >= 1 && value <= static_cast<int>(Failure::kStale); }
FERRY_SHARED constexpr Failure failure_of(uint64_t notice) { return static_cast<Failure>(notice & 0xff); }
FERRY_SHARED constexpr int reporter_of(uint64_t notice) { return static_cast<int>(notice >> 8 & 0xffffff); }

/// A notice from the host, with one accused rank or -1.
constexpr uint64_t make_alarm(uint64_t notice, int32_t accused) {
  return static_cast<uint64_t>(accused + 1) << 32 | notice;
}
FERRY_SHARED constexpr uint64_t notice_in(uint64_t alarm) { return alarm & 0xffffffff; }
FERRY_SHARED constexpr int32_t accused_in(uint64_t alarm) { return static_cast<int32_t>(alarm >> 32) - 1; }

}  // namespace ferry
