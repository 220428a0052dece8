// The 32 bits of immediate data that go with every write of the proxy. EFA carries no more than that.
#pragma once

#include <cstdint>

#include "ferry/types.hpp"

namespace ferry {

/// The bits are | kind: 2 | who: 10 | high: 10 | low: 10 |.
struct Tag {
  enum Kind : std::uint8_t {
    kHandshake,  ///< On channel `who`, once for each pair of rails.
    kPart,       ///< On channel `who`: one of the `low` writes that make message `high`.
    kCredit,     ///< On channel `who`: `high` inboxes have been freed so far.
    kErrorWord,  ///< Rank `who` reported failure `low`, and suspected rank `high`, or itself for none.
  };
  /// A `kHandshake` whose `low` is one of these belongs to the `Fetcher`, and `who` is then the sender's
  /// rank.
  enum Fetching : std::uint8_t {
    kHello = 1,  ///< Once, at set-up.
    kUnpacked,   ///< The sender will fetch no packet before `high`.
    kPiece,      ///< The piece that the receiver last asked for.
    kRequest,    ///< With a piece's number added: asks for that piece of packet `high`.
  };
  /// Counts wrap at this value, which is far above the number of messages that can be in flight.
  static constexpr std::uint32_t kFieldValues = 1024;
  static_assert(kMaxRanks <= kFieldValues);

  Kind kind;
  std::uint32_t who = 0;
  std::uint32_t high = 0;
  std::uint32_t low = 0;

  bool is_for_fetcher() const { return kind == kHandshake && low != 0; }
  static std::uint32_t wrap(std::uint64_t count) { return count % kFieldValues; }
  /// How far the count in `high` is ahead of `base`. It is negative if the count is behind.
  int ahead_of(std::uint64_t base) const {
    return static_cast<int>(wrap(high - base + kFieldValues / 2)) - static_cast<int>(kFieldValues / 2);
  }

  std::uint32_t word() const { return std::uint32_t{kind} << 30 | who << 20 | high << 10 | low; }
  static Tag from(std::uint32_t word) {
    return {static_cast<Kind>(word >> 30), wrap(word >> 20), wrap(word >> 10), wrap(word)};
  }
};

}  // namespace ferry
