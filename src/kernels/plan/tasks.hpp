// The last part of planning a high-throughput dispatch: each rank learns which tokens come to it, and builds
// its list of tasks.
//
// A source publishes its top-k entries: it writes them to its own slot, a bounded round of tokens at a time,
// and sends each rank a bit per token (lists.hpp). That rank reads only the entries that are its own
// (tile_tasks.hpp). It orders its tasks by token across all sources, which keeps all ranks in step and free
// of deadlock.
#pragma once

#include "kernels/plan/fast/tile_tasks.hpp"
#include "kernels/plan/lists.hpp"

namespace ferry {

/// `kHasFastPath` says that the kernel has the code of the folder fast.
template <class Warp, class Relay, bool kHasFastPath>
class TaskBuilder {
 public:
  FERRY_WORK TaskBuilder(WarpContext<Warp>& ctx, Relay& relay, const PlanCall& call)
      : ctx_(ctx),
        warp_(ctx.warp),
        relay_(relay),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        me_(ctx.node.rank) {}

  FERRY_WORK void run() {
    if (call_.step != PlanStep::kAll) clear_outputs();
    if (!clears_all()) clear_rows(route_.totals->used_rows, route_.totals->rows);
    const int32_t max_tiles = ceil_div(route_.totals->max_tokens, kTileTokens);
    const int32_t rounds = ceil_div(max_tiles, call_.lists.tiles);
    int32_t tasks = 0;
    for (int32_t round = 0; round < rounds; ++round) {
      if ((round > 0 || repeat()) && !publish(round)) return;
      if (!read(round, min(call_.lists.tiles, max_tiles - round * call_.lists.tiles), tasks)) return;
      if (round + 1 == rounds) break;
      if (!grid_barrier(ctx_)) return;
      announce(&SlotHead::lists_read, round);
    }
    if (!repeat() && warp_.index() == 0 && warp_.lane() == 0) route_.totals->tasks = tasks;
  }

  FERRY_WORK bool publish(int32_t round) {
    // Until its header has arrived, a peer may be writing a packet where the lists go.
    if (!wait_for_headers(ctx_)) return false;
    if (round > 0 && !await_all(&SlotHead::lists_read, round - 1)) return false;
    if constexpr (kAcross) {
      // The counts of a new dispatch are in the first round's messages already.
      if ((round > 0 || repeat()) && !relay_.await_outboxes(round)) return false;
    }
    const int32_t first_tile = round * call_.lists.tiles;
    const int32_t share = tiles_each(round);
    for (int32_t tile = warp_.index() * share; tile < min((warp_.index() + 1) * share, own_tiles(round));
         ++tile) {
      write_lists(ctx_, call_, own_lists(), me_, tile, OwnTile(warp_, call_, first_tile + tile));
      if constexpr (kAcross) relay_.pack(round, tile);
    }
    return end_publishing(round);
  }

  /// Once this warp has written its lists.
  FERRY_WORK bool end_publishing(int32_t round) {
    if (!grid_barrier(ctx_)) return false;
    if constexpr (kAcross) {
      if (!relay_.exchange(round)) return false;
    }
    announce(&SlotHead::lists_written, round);
    return true;
  }

  /// How many adjacent tiles a warp publishes.
  FERRY_WORK int32_t tiles_each(int32_t round) const {
    return small_quotient(max(own_tiles(round) - 1, 0), warp_.num_warps()) + 1;
  }

  FERRY_WORK bool await_published(int32_t round) { return await_all(&SlotHead::lists_written, round); }

  /// A barrier must follow before the lists are read.
  FERRY_WORK void clear_outputs() {
    if (clears_all()) clear_rows(0, call_.room);
  }

 private:
  static constexpr bool kAcross = Relay::kAcross;
  using RoundFlags = uint64_t (SlotHead::*)[kMaxNodeRanks];

  /// The `Routing` of `write_lists`.
  struct OwnTile {
    FERRY_WORK OwnTile(Warp& warp, const PlanCall& call, int32_t tile)
        : warp(warp),
          call(call),
          first(tile * kTileTokens),
          tokens(min(kTileTokens, call.route.tokens - first)),
          topk_entries(opaque(call.route.topk_entries_of(first))),
          weights(
              opaque(call.weighted ? call.weights + int64_t{first} * call.route.shape.num_topk : nullptr)) {}

    FERRY_WORK int32_t count_of(int32_t token) const { return call.route.chosen[first + token]; }
    FERRY_WORK uint32_t mask_of(int32_t rank) const {
      return call.route.masks[call.route.mask_index(rank, first / kTileTokens)];
    }
    FERRY_WORK TopkEntry entry_at(int32_t token, int32_t index) const {
      return warp.load(topk_entries + (token * call.route.shape.num_topk + index));
    }
    FERRY_WORK float weight_at(int32_t token, int32_t /*index*/, TopkEntry topk_entry) const {
      return weights[token * call.route.shape.num_topk + topk_entry.column];
    }

    Warp& warp;
    const PlanCall& call;
    const int32_t first;
    const int32_t tokens;
    const TopkEntry* const topk_entries;
    const float* const weights;
  };

  FERRY_WORK int32_t own_tiles(int32_t round) const {
    return min(call_.lists.tiles, route_.tiles() - round * call_.lists.tiles);
  }
  FERRY_WORK Lists own_lists() const { return call_.lists.in(ctx_.slot(me_).data, shape_); }
  FERRY_WORK bool repeat() const { return call_.repeats(); }

  /// In the rank layout each task writes its whole row, but a remote rank's lists might leave some out.
  FERRY_WORK bool clears_all() const { return shape_.by_expert || kAcross; }

  FERRY_WORK void clear_rows(int64_t begin, int64_t end) {
    const int64_t first = begin * shape_.cells_per_row(ctx_.node.group_rank);
    const int64_t cells = (end - begin) * shape_.cells_per_row(ctx_.node.group_rank);
    if (cells == 0) return;
    if (call_.out_ids != nullptr) {
      call_.for_both_ids(first, cells,
                         [&](std::byte* ids, int64_t bytes) { fill_share(warp_, ids, 0xff, bytes); });
    }
    if (call_.weighted) fill_share(warp_, call_.out_weights + first, 0, cells * 4);
  }

  FERRY_WORK void announce(RoundFlags flags, int32_t round) {
    if (warp_.index() != warp_.num_warps() - 1) return;
    signal_all(
        ctx_, [&](int32_t rank) { return &(ctx_.slot(rank).head->*flags)[me_]; },
        sequence(ctx_.epoch, round));
  }

  FERRY_WORK bool await_all(RoundFlags flags, int32_t round) {
    return await_ranks(ctx_, [&](int32_t rank) {
      return warp_.load_flag(&(ctx_.own_head().*flags)[rank]) == sequence(ctx_.epoch, round);
    });
  }

  FERRY_WORK bool read(int32_t round, int32_t tiles, int32_t& tasks) {
    if (!await_published(round)) return false;
    const int32_t first_tile = round * call_.lists.tiles;
    for (int32_t tile = warp_.index(); tile < tiles; tile += warp_.num_warps()) {
      const int32_t count = TileTasks<Warp, kAcross>(ctx_, call_, first_tile, tile).count();
      if (warp_.lane() == 0) own_lists().totals[tile] = count;
    }
    if (!grid_barrier(ctx_)) return false;

    const int32_t end = tasks + tasks_before(tiles);
    // Only a remote rank's lists can disagree with the counts, or with those that made the route.
    if (kAcross && end > (repeat() ? route_.totals->tasks : call_.room + route_.tokens)) {
      return fail(ctx_, Failure::kCorrupt, kNobody);
    }
    const int32_t first_task = tasks;
    tasks = end;
    if constexpr (kHasFastPath) {
      // The barrier above lets `TaskScratch` take the place of `SortScratch`.
      using Fast = FastTileTasks<Warp>;
      if (Fast::serves(warp_, call_)) return build<Fast>(first_tile, tiles, first_task);
    }
    return build<TileTasks<Warp, kAcross>>(first_tile, tiles, first_task);
  }

  template <class Tasks>
  FERRY_WORK bool build(int32_t first_tile, int32_t tiles, int32_t first_task) {
    const int32_t parts = max(1, small_quotient(warp_.num_warps(), tiles));
    for (int32_t item = warp_.index(); item < tiles * parts; item = next_item(item, first_tile, tiles)) {
      const int32_t tile = small_quotient(item, parts);
      if (!Tasks(ctx_, call_, first_tile, tile)
               .build(first_task + tasks_before(tile), {item - tile * parts, parts})) {
        return false;
      }
    }
    return true;
  }

  /// An SM favours some of its warps, so a kernel that only plans, and thus has the tickets to itself, hands
  /// out tiles by them. A round uses up one for each tile.
  FERRY_WORK int32_t next_item(int32_t item, int32_t first_tile, int32_t tiles) {
    if (!kHasFastPath || tiles <= warp_.num_warps()) return item + warp_.num_warps();
    return warp_.num_warps() + static_cast<int32_t>(take_tickets(ctx_, 1)) - first_tile;
  }

  FERRY_WORK int32_t tasks_before(int32_t tile) {
    const int32_t* totals = own_lists().totals;
    int32_t sum = 0;
    FERRY_UNROLL
    for (int32_t earlier = warp_.lane(); earlier < tile; earlier += Warp::kLanes) sum += totals[earlier];
    return total(warp_, sum);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Relay& relay_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
};

}  // namespace ferry
