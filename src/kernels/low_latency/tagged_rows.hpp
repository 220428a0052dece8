// Reads a token that the fast path has sent as tagged data, for the general code: see common/tagged.hpp. Its
// row is whole vectors, and its scales are whole words.
#pragma once

#include "kernels/primitives/waits.hpp"

namespace ferry {

/// The bytes of a token's row and scales that one warp moves.
struct TokenPart {
  Part::Range row;
  Part::Range scales;
};

FERRY_WORK TokenPart part_of_token(const DispatchCall& call, Part part) {
  return {part.of(static_cast<int32_t>(call.fields[0].bytes), TaggedPiece::kRowBytes),
          part.of(static_cast<int32_t>(call.fields[1].bytes), 4)};
}

/// Waits for the token at `from`, which `source` writes, and copies it to each lane's `destination(arrived)`.
/// That function is called while the loads are on their way, and again for as long as it clears `arrived`.
template <class Warp, class GetDestination>
FERRY_WORK bool read_tagged_token(WarpContext<Warp>& ctx, const DispatchCall& call, std::byte* from,
                                  int32_t source, TokenPart part, GetDestination destination) {
  Warp& warp = ctx.warp;
  const uint32_t tag = tag_of(ctx.epoch);
  const std::byte* pieces = from + call.tagged.row_at;
  const Tagged nothing{{}, tag};
  Destination mine;
  bool has_destination = false;
  int32_t offset = part.row.begin + warp.lane() * 16;
  int32_t word = (part.scales.begin >> 2) + warp.lane();
  Deadline deadline;
  FERRY_ROLLED
  while (!has_destination || offset - warp.lane() * 16 < part.row.end ||
         (word - warp.lane()) * 4 < part.scales.end) {
    const TaggedVector place(offset);
    const bool has_vector = offset < part.row.end;
    const bool has_scale = word * 4 < part.scales.end;
    const Tagged head = has_vector ? warp.load_atomic(place.head(pieces)) : nothing;
    const Tagged tail = has_vector ? warp.load_atomic(place.tail(pieces)) : nothing;
    const Tagged scale =
        has_scale ? warp.load_atomic(at_offset<Tagged>(from, call.tagged.scales_at) + word) : nothing;
    if (!has_destination) {
      has_destination = true;
      mine = destination(has_destination);
    }
    if (!has_destination || warp.ballot(head.tag != tag || tail.tag != tag || scale.tag != tag) != 0) {
      if (!idle_for(ctx, deadline, source)) return false;
      continue;
    }
    const Vector vector = place.join(head, tail);
    FERRY_ROLLED
    for (uint32_t rest = warp.ballot(mine.data != nullptr); rest != 0; rest &= rest - 1) {
      std::byte* row = warp.shuffle(mine.data, lowest_bit(rest));
      std::byte* scales = warp.shuffle(mine.scales, lowest_bit(rest));
      if (has_vector) warp.store(at_offset<Vector>(row, offset), vector);
      if (has_scale) *at_offset<uint32_t>(scales, word * call.scale_map.word_stride) = scale.words[0];
    }
    offset += Warp::kLanes * 16;
    word += Warp::kLanes;
  }
  return true;
}

}  // namespace ferry
