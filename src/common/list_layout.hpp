// The lists through which a source's routing reaches the ranks of a node, in a high-throughput dispatch. They
// lie at the start of a slot's data, before its ring. See kernels/plan/tasks.hpp.
#pragma once

#include "common/window_layout.hpp"

namespace ferry {

/// What a token's first entry on a rank says of its others there.
struct ListLink {
  int32_t others;
  int32_t next;   ///< The index in the tile of the second entry. Each later one lies just before that.
  int32_t index;  ///< Of the first among the token's entries. See `Shape::peer_index` for when it is needed.

  static constexpr int kNarrowWidth = 5;
  static constexpr int32_t kNarrowTopk = 1 << kNarrowWidth;

  /// The bits of `others`. `index` fits beside them whenever top-k is below `kMaxNodeRanks`.
  FERRY_SHARED static int width_for(const Shape& shape) {
    return highest_bit(max(shape.num_topk, int32_t{kNarrowTopk}) - 1) + 1;
  }
  FERRY_SHARED uint32_t pack(int width) const {
    return (static_cast<uint32_t>(index) << (width + kTileBits) | next) << width | others;
  }
  FERRY_SHARED static ListLink unpack(uint32_t word, int width) {
    return {static_cast<int32_t>(word & bits_below(width)),
            static_cast<int32_t>(word >> width & bits_below(width + kTileBits)),
            static_cast<int32_t>(word >> (2 * width + kTileBits))};
  }

 private:
  static constexpr int kTileBits = 5;
  static_assert(kTileTokens == 1 << kTileBits && kMaxExperts <= 1 << 13 && kMaxNodeRanks <= 1 << 9);
};

/// A top-k entry in a source's `Lists`.
struct alignas(16) ListEntry {
  TopkEntry topk_entry;
  float weight;
  uint32_t link;  ///< A `ListLink`.
};

/// The tokens of a tile that go from a source to a rank. Their first entries on that rank are adjacent.
struct alignas(8) ListRun {
  uint32_t mask;
  int32_t first;

  FERRY_SHARED int32_t index_of(int32_t token) const { return first + count_bits(mask & bits_below(token)); }
};

/// The routing of one round of tokens, as it lies in a slot.
struct Lists {
  // Of the slot's owner as a source. A tile's entries begin with the runs, in the order of the ranks. A
  // token's later entries on a rank fill it from the back.
  ListEntry* entries;  ///< [tile][kTileTokens * num_topk], which the peers read
  ListRun* sent_runs;  ///< [tile][rank of the node]
  // Of the slot's owner as a receiver.
  ListRun* runs;         ///< [tile][source], which the sources write
  uint32_t* task_masks;  ///< [tile][source]: the tokens that get a task
  int32_t* totals;       ///< [tile]: tasks

  FERRY_SHARED ListEntry* entries_of(int32_t tile, const Shape& shape) const {
    return entries + tile * kTileTokens * shape.num_topk;
  }
};

struct ListLayout {
  static constexpr int64_t kMaxTiles = 256;
  /// Lists take this share of a slot at most, unless a single tile needs more.
  static constexpr int64_t kShare = 8;

  int32_t tiles = 0;  ///< Per round.
  int64_t bytes = 0;

  static constexpr int64_t tile_bytes(const Shape& shape) {
    return kTileTokens * int64_t{16} * shape.num_topk + 8 * shape.node_ranks + 12 * shape.ranks + 4;
  }
  static constexpr ListLayout make(const Shape& shape, int64_t data_bytes, int64_t max_tiles = kMaxTiles) {
    const int64_t tiles = max<int64_t>(1, min(max_tiles, data_bytes / kShare / tile_bytes(shape)));
    return {static_cast<int32_t>(tiles), round_up(tiles * tile_bytes(shape), kLineBytes)};
  }

  FERRY_SHARED int32_t tokens() const { return tiles * kTileTokens; }
  FERRY_SHARED Lists in(std::byte* data, const Shape& shape) const {
    auto* const entries = at_offset<ListEntry>(data, 0);
    auto* const sent_runs = reinterpret_cast<ListRun*>(entries + tokens() * shape.num_topk);
    ListRun* const runs = sent_runs + tiles * shape.node_ranks;
    auto* const task_masks = reinterpret_cast<uint32_t*>(runs + tiles * shape.ranks);
    return {entries, sent_runs, runs, task_masks,
            reinterpret_cast<int32_t*>(task_masks + tiles * shape.ranks)};
  }
};

}  // namespace ferry
