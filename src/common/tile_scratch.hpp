// The scratch memory in which a warp plans its tiles on the fast path of a high-throughput dispatch: first as
// a source and then as a receiver. See kernels/plan/fast.
#pragma once

#include "common/list_layout.hpp"
#include "common/tagged.hpp"

namespace ferry {

/// Of a receiver, for one tile and 32 sources, each of which has a lane.
struct TaskScratch {
  struct alignas(16) Source {
    const ListEntry* entries;
    int32_t source;
    int32_t first_row;  ///< In the rank layout.
  };
  struct alignas(16) Token {
    int32_t first_task;
    uint32_t lanes;  ///< Those whose source has a task for it.
    int32_t chosen;  ///< Of this rank's token with this index.
  };
  /// A task that has rows.
  struct Item {
    int32_t entry;  ///< The index in the tile of its first.
    int32_t lane;
    int32_t token;

    FERRY_SHARED uint32_t pack() const { return (entry * 32 + token) * 32 + lane; }
    FERRY_SHARED static Item unpack(uint32_t word) {
      return {static_cast<int32_t>(word >> 10), static_cast<int32_t>(word & 31),
              static_cast<int32_t>(word >> 5 & 31)};
    }
  };

  Source sources[32];
  Token tokens[kTileTokens];
  uint32_t items[32 * kTileTokens];
};

/// Of a source, for one segment of tiles.
struct SortScratch {
  /// A lane keeps a token's top-k entries in registers.
  static constexpr int32_t kMaxTopk = 8;

  /// A rank's `ListRun`, and the tokens that earlier tiles send it.
  struct alignas(16) Run {
    ListRun run;
    int32_t before;
  };

  /// The bits of a tile's `TopkEntry`s, and then of its `ListEntry`s, on their way to device memory.
  std::byte* entries;
  Run* runs;        ///< [rank]
  int32_t* counts;  ///< [expert]
  uint32_t* lanes;  ///< [expert], by expert: the tokens of the tile that have it

  /// For one warp. By rank the counts are done with before the first entry, and share its memory.
  FERRY_SHARED static int32_t bytes(const Shape& shape) {
    const int32_t table = (shape.experts * 4 + 15) & -16;
    return shape.ranks * int32_t{sizeof(Run)} +
           (shape.by_expert ? kEntryBytes + 2 * table : max(int32_t{kEntryBytes}, table));
  }

  /// `memory` is the block's.
  FERRY_SHARED static SortScratch in(std::byte* memory, int32_t warp_in_block, const Shape& shape) {
    auto* const runs = at_offset<Run>(memory, opaque(warp_in_block * bytes(shape)));
    auto* const entries = reinterpret_cast<std::byte*>(runs + shape.ranks);
    auto* const counts = at_offset<int32_t>(entries, shape.by_expert ? kEntryBytes : 0);
    return {entries, runs, counts, reinterpret_cast<uint32_t*>(counts + shape.experts)};
  }

 private:
  static constexpr int32_t kEntryBytes = kTileTokens * kMaxTopk * sizeof(ListEntry);
};

/// Whether a warp with a `TaskScratch` can build the tasks.
FERRY_SHARED bool has_fast_tasks(const Shape& shape) {
  return !shape.is_map && shape.num_topk <= ListLink::kNarrowTopk && shape.node_ranks == shape.ranks;
}
/// Whether one with a `SortScratch` can sort too.
FERRY_SHARED bool has_fast_sort(const Shape& shape) {
  return has_fast_tasks(shape) && shape.num_topk <= SortScratch::kMaxTopk;
}

}  // namespace ferry
