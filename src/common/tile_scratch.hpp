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

/// Of a source.
struct TileScratch {
  /// A rank's `ListRun`, and the tokens that earlier tiles send it.
  struct alignas(16) Run {
    ListRun run;
    int32_t before;
  };
  struct alignas(16) Keys {
    static constexpr int32_t kCount = 4;
    int32_t at[kCount];
  };

  /// Each token's keys are padded to whole `Keys`, so there are the most at top-1.
  static constexpr int32_t kKeys = kTileTokens;

  Vector* entries;  ///< Each a `ListEntry`, where it will lie in the `Lists`.
  Keys* keys;
  Run* runs;        ///< [rank]
  int32_t* counts;  ///< [expert]
  uint32_t* lanes;  ///< [expert], by expert: those that have it in this step

  /// The fast path serves ids within one node, if a token's fit the lanes of a warp.
  FERRY_SHARED static bool serves(const Shape& shape) {
    return !shape.is_map && shape.num_topk <= ListLink::kNarrowTopk && shape.node_ranks == shape.ranks;
  }

  /// For one warp.
  FERRY_SHARED static int32_t bytes(const Shape& shape) {
    const int32_t records = kTileTokens * shape.num_topk + kKeys + shape.ranks;
    const int32_t words = shape.experts * (shape.by_expert ? 2 : 1);
    return max<int32_t>((records + ((words + 3) >> 2)) * 16, sizeof(TaskScratch));
  }

  /// `memory` is the block's.
  FERRY_SHARED static TileScratch in(std::byte* memory, int32_t warp_in_block, const Shape& shape) {
    memory += warp_in_block * bytes(shape);
    auto* const entries = at_offset<Vector>(memory, 0);
    auto* const keys = reinterpret_cast<Keys*>(entries + kTileTokens * shape.num_topk);
    auto* const runs = reinterpret_cast<Run*>(keys + kKeys);
    auto* const counts = reinterpret_cast<int32_t*>(runs + shape.ranks);
    return {entries, keys, runs, counts, reinterpret_cast<uint32_t*>(counts + shape.experts)};
  }
};

}  // namespace ferry
