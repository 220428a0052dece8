// The device memory of a route: what planning a dispatch produces, and what the dispatch and its combine
// follow. It lies outside the window, so any number of routes can be alive.
#pragma once

#include "common/records.hpp"
#include "common/shape.hpp"

namespace ferry {

struct RouteTotals {
  int32_t rows;        ///< Of the output.
  int32_t used_rows;   ///< Up to the end of the last expert's padding.
  int32_t dropped;     ///< Rows lost to `capacity`.
  int32_t max_tokens;  ///< On any rank.
  int32_t tasks;
  int32_t targets;
  /// A low-latency dispatch leaves a task or an empty entry (a hole) for every token of every source, so that
  /// it needs no prefix sum.
  bool has_holes;
  /// The dispatch that made the route, as `Signature::of_route` has it. The host cannot know it, since ranks
  /// may replay different graphs.
  uint32_t origin;
};

/// Where the rows that an expert kept end, and where their padding does.
struct Extent {
  int32_t end;
  int32_t padded_end;
};

struct RouteView {
  Shape shape;
  int32_t tokens = 0;
  int32_t expert_rows = 0;  ///< See `RowLimit`.
  bool may_drop = false;    ///< See `DispatchArgs::drop`.

  // Sized by this rank's tokens, before the counts are known.
  RouteTotals* totals = nullptr;
  int32_t* source_tokens = nullptr;    ///< [source]
  int32_t* first_rows = nullptr;       ///< [source][local bin]
  Extent* extents = nullptr;           ///< [local expert]
  int32_t* counts = nullptr;           ///< [local expert]: a copy of the output, which the caller may change
  int32_t* chosen = nullptr;           ///< [token]: top-k entries on this node, which come first
  int32_t* chosen_anywhere = nullptr;  ///< [token]: top-k entries in use
  TopkEntry* topk_entries = nullptr;   ///< [token][num_topk]
  uint32_t* masks = nullptr;           ///< [tile][rank]: the tokens that go to the rank
  int32_t* masks_before = nullptr;     ///< [tile][rank]: bits set in the rank's earlier masks
  Task* own = nullptr;                 ///< [token]: its rows on this rank

  // Sized by the output rows.
  /// In ascending order of token: each token of this rank, and each of another that has a row here.
  Task* tasks = nullptr;
  Target* targets = nullptr;
  int16_t* ids = nullptr;  ///< In the rank layout: a narrow copy of the output, like `counts`.

  FERRY_SHARED int32_t tiles() const { return ceil_div(tokens, kTileTokens); }
  FERRY_SHARED TopkEntry* topk_entries_of(int32_t token) const {
    return topk_entries + int64_t{token} * shape.num_topk;
  }
  /// Whether a token has a top-k entry on these ranks of another node.
  FERRY_SHARED bool goes_to(int32_t token, int32_t first_rank, int32_t ranks) const {
    bool found = false;
    for (int32_t i = chosen[token]; i < chosen_anywhere[token]; ++i) {
      const int32_t rank = shape.rank_of(topk_entries_of(token)[i].expert);
      found = found || (rank >= first_rank && rank < first_rank + ranks);
    }
    return found;
  }
  FERRY_SHARED int64_t mask_index(int32_t rank, int32_t tile) const {
    return int64_t{tile} * shape.ranks + rank;
  }
  FERRY_SHARED int32_t* first_rows_of(int32_t source) const {
    return first_rows + int64_t{source} * shape.bins_per_rank();
  }
  FERRY_SHARED RowLimit limit() const { return {totals->rows, expert_rows}; }
  FERRY_SHARED Target target(const Task& task, int32_t index) const {
    return task.count == 1 ? Target{task.first, task.column} : targets[task.first + index];
  }

  FERRY_SHARED int32_t last_column(const Task& task) const { return target(task, task.count - 1).column; }

  /// These two point the arrays into `memory`, if there is any, and return the bytes that they take.
  int64_t place_tokens(void* memory) {
    Arena arena{static_cast<std::byte*>(memory)};
    arena(totals, 1);
    arena(source_tokens, shape.ranks);
    arena(first_rows, int64_t{shape.ranks} * shape.bins_per_rank());
    arena(extents, shape.experts_per_rank);
    arena(counts, shape.experts_per_rank);
    arena(chosen, tokens);
    chosen_anywhere = chosen;
    if (shape.node_ranks < shape.ranks) arena(chosen_anywhere, tokens);
    arena(topk_entries, int64_t{tokens} * shape.num_topk);
    arena(masks, mask_index(0, tiles()));
    arena(masks_before, mask_index(0, tiles()));
    arena(own, tokens);
    return arena.used;
  }
  /// `packet_tokens`: the most that a low-latency dispatch may bring from each source.
  int64_t place_rows(void* memory, int64_t rows, int64_t packet_tokens, int64_t num_ids) {
    Arena arena{static_cast<std::byte*>(memory)};
    arena(tasks, max(rows + tokens, packet_tokens * shape.ranks));
    arena(targets, shape.by_expert ? max(rows, packet_tokens * shape.ranks * shape.num_topk) : 0);
    arena(ids, num_ids);
    return arena.used;
  }

 private:
  struct Arena {
    std::byte* memory;
    int64_t used = 0;

    template <class T>
    void operator()(T*& array, int64_t count) {
      if (memory != nullptr) array = at_offset<T>(memory, used);
      used += round_up(count * static_cast<int64_t>(sizeof(T)), 16);
    }
  };
};

}  // namespace ferry
