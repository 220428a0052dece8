// Data that shows its own arrival. Each 16 bytes hold 12 of payload and a tag that names the call, and are
// written and read as one atomic access. So a reader polls the data itself, and the writer needs neither a
// flag nor a fence, which at system scope costs 1.5 us on an H100. Every bit pattern of the payload passes
// unchanged.
//
// Low-latency calls send their counts like this, and the rows of a batch of a few tokens too. Each slot has
// an area that holds nothing else, so that no other data can be taken for a tag.
#pragma once

#include <type_traits>

#include "common/records.hpp"

namespace ferry {

struct alignas(16) Tagged {
  uint32_t words[3];
  uint32_t tag;
};

/// The size of each slot's area. It holds three tokens of 14 KB from each of eight ranks.
inline constexpr int32_t kTaggedBytes = 468 << 10;

/// However short the rows are. With more tokens, polling them costs more than the fence that it saves.
inline constexpr int32_t kMaxTaggedTokens = 16;

/// Never 0, which a new window holds. A slot's tags repeat after 2^31 uses of it.
FERRY_SHARED constexpr uint32_t tag_of(uint64_t epoch) {
  return static_cast<uint32_t>(epoch / kSlots) | 1U << 31;
}
/// Whether this call ends by clearing its slot's area. That happens twice before a tag repeats, since a row
/// that nobody waited for may arrive just after the first time.
FERRY_SHARED constexpr bool clears_tags(uint64_t epoch) { return (epoch / kSlots + 1) % (1U << 30) == 0; }

/// 16 bytes of a row.
struct alignas(16) Vector {
  uint32_t words[4];
};

/// The bits of a record of 8 or 16 bytes.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, Vector>;

/// A piece of a row: 32 vectors, one for each lane of a warp.
struct TaggedPiece {
  static constexpr int32_t kVectors = 32;
  static constexpr int32_t kRowBytes = kVectors * 16;

  Tagged heads[kVectors];  ///< The first three words of each vector.
  Tagged tails[12];        ///< The last words of three vectors each. One is spare, to keep pieces aligned.

  /// The size of a row of so many bytes as pieces.
  static constexpr int64_t bytes_for(int64_t row_bytes) {
    return ceil_div<int64_t>(row_bytes, kRowBytes) * static_cast<int64_t>(sizeof(TaggedPiece));
  }
};

/// Where the vector at a row's byte `offset` lies among the row's pieces.
class TaggedVector {
 public:
  FERRY_SHARED explicit TaggedVector(int32_t offset)
      : piece_(static_cast<uint32_t>(offset) / TaggedPiece::kRowBytes),
        index_(static_cast<uint32_t>(offset) / 16 % TaggedPiece::kVectors) {}

  FERRY_SHARED Tagged* head(const std::byte* row) const { return piece_in(row)->heads + index_; }
  FERRY_SHARED Tagged* tail(const std::byte* row) const { return piece_in(row)->tails + index_ / 3; }
  /// The first of three vectors writes their tail.
  FERRY_SHARED bool writes_tail() const { return index_ % 3 == 0; }

  FERRY_SHARED Vector join(const Tagged& head, const Tagged& tail) const {
    const uint32_t last = index_ % 3 == 0 ? tail.words[0] : (index_ % 3 == 1 ? tail.words[1] : tail.words[2]);
    return {{head.words[0], head.words[1], head.words[2], last}};
  }

 private:
  FERRY_SHARED TaggedPiece* piece_in(const std::byte* row) const {
    return reinterpret_cast<TaggedPiece*>(const_cast<std::byte*>(row)) + piece_;
  }

  uint32_t piece_;
  uint32_t index_;
};

/// The area in a dispatch: | a `Summary` from each rank of the node | the tokens of each rank |
/// A token is: | a unit for each top-k entry | the row's pieces | a unit for each word of its scales |
struct TaggedDispatch {
  /// Quantised rows pass through this much of the sender's `State`.
  static constexpr int32_t kQuantizedBytes = 32 << 10;

  int32_t tokens = -1;  ///< The most with which this rank sends its rows tagged, or -1 if it never does.
  int32_t tokens_at = 0;
  int32_t source_bytes = 0;
  int32_t token_bytes = 0;
  int32_t row_at = 0;  ///< Within a token, like the next.
  int32_t scales_at = 0;

  FERRY_SHARED int32_t offset_of(int32_t source, int32_t token) const {
    return tokens_at + source * source_bytes + token * token_bytes;
  }
};

/// The area in a combine: the pieces of each partial, by token and peer index.
struct TaggedCombine {
  int32_t tokens = -1;  ///< The partials are tagged if no rank has more. Equal on all ranks.
  int32_t partial_bytes = 0;
  int32_t token_bytes = 0;

  FERRY_SHARED int32_t offset_of(int32_t token, int32_t peer_index) const {
    return token * token_bytes + peer_index * partial_bytes;
  }
};

}  // namespace ferry
