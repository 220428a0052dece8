// Writes and reads the rows of a dispatch as tagged data: see common/tagged.hpp. Both functions are
// collective, and take a part of one token, whose row is whole vectors and whose scales are whole words.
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

/// Copies from `record`, or if that is null from the input's token. `destination()` gives each lane the
/// token's place in some rank's area, or null. It is called once the first loads are on their way.
template <class Warp, class GetDestination>
FERRY_WORK void write_tagged_token(WarpContext<Warp>& ctx, const DispatchCall& call, const std::byte* record,
                                   int32_t token, TokenPart part, GetDestination destination) {
  Warp& warp = ctx.warp;
  const uint32_t tag = tag_of(ctx.epoch);
  const std::byte* row = call.fields[0].source(record, token);
  const auto* scales = reinterpret_cast<const uint32_t*>(call.fields[1].source(record, token));
  std::byte* mine = nullptr;
  uint32_t lanes = 0;
  bool first = true;
  FERRY_ROLLED
  for (int32_t offset = part.row.begin + warp.lane() * 16, word = (part.scales.begin >> 2) + warp.lane();
       offset - warp.lane() * 16 < part.row.end || (word - warp.lane()) * 4 < part.scales.end;
       offset += Warp::kLanes * 16, word += Warp::kLanes) {
    const TaggedVector place(offset);
    const bool has_vector = offset < part.row.end;
    const bool has_tail = has_vector && place.writes_tail();
    const bool has_scale = word * 4 < part.scales.end;
    const auto last_word_after = [&](int32_t vectors) {
      const int32_t at = offset + vectors * 16;
      return has_tail && at < part.row.end ? reinterpret_cast<const uint32_t*>(row + at)[3] : 0;
    };
    const Vector vector = has_vector ? warp.load(reinterpret_cast<const Vector*>(row + offset)) : Vector{};
    const Tagged tail{{vector.words[3], last_word_after(1), last_word_after(2)}, tag};
    const uint32_t scale = has_scale ? scales[word] : 0;
    if (first) {
      mine = destination();
      lanes = warp.ballot(mine != nullptr);
      first = false;
    }
    FERRY_ROLLED
    for (uint32_t rest = lanes; rest != 0; rest &= rest - 1) {
      std::byte* to = warp.shuffle(mine, lowest_bit(rest));
      std::byte* pieces = to + call.tagged.row_at;
      if (has_vector)
        warp.store_atomic(place.head(pieces), {{vector.words[0], vector.words[1], vector.words[2]}, tag});
      if (has_tail) warp.store_atomic(place.tail(pieces), tail);
      if (has_scale)
        warp.store_atomic(at_offset<Tagged>(to, call.tagged.scales_at) + word, {{scale, 0, 0}, tag});
    }
  }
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
