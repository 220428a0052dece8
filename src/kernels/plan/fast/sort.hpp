// The fast path of a source's planning: see `TileScratch::serves`. It gives the same route and the same first
// round of lists as sort.hpp and lists.hpp, in a third of the instructions.
//
// The first pass over the ids only counts them, so the peers and the host get the counts early. The second
// sorts, numbers and lists each top-k entry at once. All that is scattered goes to scratch memory, and from
// there to device memory in whole lines.
#pragma once

#include "common/tile_scratch.hpp"
#include "kernels/plan/lists.hpp"
#include "kernels/plan/sort.hpp"

namespace ferry {

/// Whether a kernel that has the fast path takes it. The host gives it the scratch memory if it can.
template <class Warp>
FERRY_WORK bool plans_fast(const WarpContext<Warp>& ctx, const PlanCall& call) {
  const Shape& shape = call.route.shape;
  return TileScratch::serves(shape) && !call.repeats() && !ctx.any_excluded() &&
         ctx.warp.warps_per_block() * TileScratch::bytes(shape) <= ctx.warp.scratch_bytes();
}

template <class Warp>
class FastSorter {
  static_assert(Warp::kLanes == kTileTokens);

 public:
  /// It works on the segment of `sorter`, which also scans the counts between the two passes.
  FERRY_WORK FastSorter(WarpContext<Warp>& ctx, const PlanCall& call, TopkSorter<Warp, false>& sorter)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        sorter_(sorter),
        scratch_(TileScratch::in(warp_.scratch(), warp_.warp_in_block(), shape_)) {}

  /// The first pass: fills the segment's histogram and masks.
  FERRY_WORK void count() {
    const Part::Range tiles = sorter_.segment();
    if (tiles.begin >= tiles.end) return;
    sorter_.prefetch(tiles.begin);
    for_each(warp_, shape_.experts, [&](int32_t expert) { scratch_.counts[expert] = 0; });
    FERRY_ROLLED
    for (int32_t tile = tiles.begin; tile < tiles.end; ++tile) {
      if (tile + 1 < tiles.end) sorter_.prefetch(tile + 1);
      count_tile(tile);
    }
    int32_t* histogram = sorter_.histogram(warp_.index());
    for_each(warp_, shape_.experts, [&](int32_t expert) { histogram[expert] = scratch_.counts[expert]; });
  }

  /// The second pass, after the scans. Returns false if the call has failed.
  FERRY_WORK bool publish() {
    const Part::Range tiles = sorter_.segment();
    if (shape_.by_expert && tiles.begin < tiles.end) {
      const int32_t* before = sorter_.histogram(warp_.index());
      FERRY_UNROLL
      for (int32_t expert = warp_.lane(); expert < shape_.experts; expert += Warp::kLanes) {
        scratch_.counts[expert] = before[expert];
        scratch_.lanes[expert] = 0;
      }
    }
    constexpr int32_t kNoKey = 1 << 30;
    scratch_.keys[warp_.lane()] = Keys{{kNoKey, kNoKey, kNoKey, kNoKey}};
    FERRY_ROLLED
    for (int32_t tile = tiles.begin;; ++tile) {
      Filled filled{};
      if (tile < tiles.end) filled = shape_.by_expert ? sort_tile<true>(tile) : sort_tile<false>(tile);
      // Until its header has arrived, a peer may be writing a packet where the lists go.
      if (!wait_for_headers(ctx_)) return false;
      if (tile < min(tiles.end, call_.lists.tiles)) send_tile(tile, filled);
      if (tile + 1 >= tiles.end) return true;
    }
  }

 private:
  using Keys = TileScratch::Keys;

  /// The first and the last word of an id, which are one if it is narrow. So loading it needs no branch, and
  /// no arithmetic that would wait for the load.
  struct Id {
    uint32_t low;
    uint32_t high;
  };
  struct Cell {
    Id id;
    float weight;
  };
  /// A tile's entries are those before `runs_end` and those after `last_free`.
  struct Filled {
    int32_t runs_end;
    int32_t last_free;
  };

  FERRY_WORK int32_t tokens_in(int32_t tile) const {
    return min(kTileTokens, route_.tokens - tile * kTileTokens);
  }
  FERRY_WORK int64_t first_cell(int32_t tile) const { return int64_t{tile} * kTileTokens * shape_.num_topk; }
  FERRY_WORK const std::byte* ids_of(int32_t tile) const {
    return opaque(static_cast<const std::byte*>(call_.routing) + first_cell(tile) * call_.id_bytes());
  }

  FERRY_WORK Id load_id(const std::byte* ids, uint32_t cell) const {
    const auto* words = reinterpret_cast<const uint32_t*>(ids + uint64_t{cell} * uint32_t(call_.id_bytes()));
    return {words[0], words[call_.wide_ids ? 1 : 0]};
  }
  FERRY_WORK bool is_expert(Id id) const {
    return (id.low < static_cast<uint32_t>(shape_.experts)) & ((id.high & (call_.wide_ids ? ~0U : 0)) == 0);
  }

  FERRY_WORK void count_tile(int32_t tile) {
    constexpr int32_t kInFlight = 8;
    const int32_t cells = tokens_in(tile) * shape_.num_topk;
    const std::byte* ids = ids_of(tile);
    auto* const masks = reinterpret_cast<uint32_t*>(scratch_.runs);
    for_each(warp_, shape_.ranks, [&](int32_t rank) { masks[rank] = 0; });
    warp_.sync();
    uint32_t bad = ~0U;
    FERRY_ROLLED
    for (int32_t base = 0; base < cells; base += kInFlight * Warp::kLanes) {
      const auto cell_at = [&](int32_t i) { return base + i * Warp::kLanes + warp_.lane(); };
      Id loaded[kInFlight];
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) {
        loaded[i] = load_id(ids, min(cell_at(i), cells - 1));
      }
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (cell_at(i) >= cells) continue;
        if (is_expert(loaded[i])) {
          const auto expert = static_cast<int32_t>(loaded[i].low);
          warp_.add(scratch_.counts + expert, 1);
          warp_.set_bits(masks + shape_.rank_of(expert), 1U << small_quotient(cell_at(i), shape_.num_topk));
        } else if ((loaded[i].low & loaded[i].high) != ~0U) {
          bad = min<uint32_t>(bad, cell_at(i));
        }
      }
    }
    warp_.sync();
    for_each(warp_, shape_.ranks,
             [&](int32_t rank) { route_.masks[route_.mask_index(rank, tile)] = masks[rank]; });
    sorter_.note_bad_cell(tile * kTileTokens, bad);
    if (call_.expected_ranks != nullptr) sorter_.compare_ranks(tile, tokens_in(tile));
  }

  /// Writes the tile's part of the route, and leaves its lists in scratch memory.
  template <bool kByExpert>
  FERRY_WORK Filled sort_tile(int32_t tile) {
    const int32_t num_topk = shape_.num_topk;
    const std::byte* ids = ids_of(tile);
    const float* weights = opaque(call_.weighted ? call_.weights + first_cell(tile) : nullptr);
    TopkEntry* const topk_entries = opaque(route_.topk_entries + first_cell(tile));
    int32_t* const chosen = opaque(route_.chosen + tile * kTileTokens);
    const int32_t token_keys = (num_topk + Keys::kCount - 1) / Keys::kCount;
    Keys* const keys = scratch_.keys + small_quotient(warp_.lane(), num_topk) * token_keys;

    warp_.sync();
    int32_t before = 0;
    const int32_t runs_end = for_each_run(
        warp_, shape_,
        [&](int32_t rank) {
          before = route_.masks_before[route_.mask_index(rank, tile)];
          return route_.masks[route_.mask_index(rank, tile)];
        },
        [&](int32_t rank, ListRun run) { scratch_.runs[rank] = {run, before}; });

    LaterEntries later(shape_);
    for_each_entry<true>(
        warp_, tokens_in(tile), [&](int32_t /*token*/) { return num_topk; },
        [&](int32_t token, int32_t column) {
          const int32_t cell = token * num_topk + column;
          return Cell{load_id(ids, cell), call_.weighted ? weights[cell] : 0};
        },
        [&](bool valid, int32_t token, int32_t column, Cell cell) {
          const bool used = valid && is_expert(cell.id);
          const int32_t expert = used ? static_cast<int32_t>(cell.id.low) : 0;
          const int32_t rank = shape_.rank_of(expert);
          const Sorted sorted = sort(keys, token_keys, used ? rank : kMaxRanks, column);
          const int32_t first_lane = warp_.lane() - column;
          const int32_t count = count_bits(warp_.ballot(used) >> first_lane << (32 - num_topk));
          if (valid && column == 0) chosen[token] = count;
          const bool follows = used && sorted.follows;
          const int32_t place = first_lane + sorted.index;
          const uint32_t followers = total<Warp, int32_t>(warp_, follows ? 1U << place : 0);
          const ListLink link = later.link(followers, place & (Warp::kLanes - 1), sorted.index);
          const TileScratch::Run run = scratch_.runs[rank];
          const int32_t in_run = count_bits(run.run.mask & bits_below(token & (kTileTokens - 1)));
          const TopkEntry entry{kByExpert ? next_position(used, expert) : run.before + in_run,
                                static_cast<int16_t>(expert), static_cast<int16_t>(column)};
          if (!used) return;
          warp_.store(topk_entries + (token * num_topk + sorted.index), entry);
          scratch_.entries[follows ? link.next : run.run.first + in_run] =
              bits_as<Vector>(ListEntry{entry, cell.weight, link.pack(ListLink::kNarrowWidth)});
        });
    warp_.sync();
    return {runs_end, later.last_free()};
  }

  struct Sorted {
    int32_t index;  ///< Among the token's sorted entries.
    bool follows;   ///< Whether the one before it is on the same rank.
  };

  /// Collective. Each lane compares its key with all `keys` of its token.
  FERRY_WORK Sorted sort(Keys* keys, int32_t count, int32_t rank, int32_t column) {
    const int32_t key = rank * ListLink::kNarrowTopk + column;
    warp_.sync();
    reinterpret_cast<int32_t*>(keys)[column] = key;
    warp_.sync();
    uint32_t index = 0;
    // Without signs, the nearest of the lower keys has the greatest difference.
    uint32_t nearest = 0;
    FERRY_ROLLED
    do {
      const Keys others = keys[--count];
      FERRY_UNROLL_ALL
      for (const int32_t other : others.at) {
        index += static_cast<uint32_t>(other - key) >> 31;
        nearest = max<uint32_t>(nearest, other - key);
      }
    } while (count > 0);
    return {static_cast<int32_t>(index), nearest > ~static_cast<uint32_t>(column)};
  }

  /// Collective. Lanes with the same expert take consecutive positions, in lane order.
  FERRY_WORK int32_t next_position(bool used, int32_t expert) {
    if (used) warp_.set_bits(scratch_.lanes + expert, 1U << warp_.lane());
    warp_.sync();
    const uint32_t same = scratch_.lanes[expert];
    const int32_t position = scratch_.counts[expert] + count_bits(same & bits_below(warp_.lane()));
    warp_.sync();
    if (same >> warp_.lane() == 1) {
      scratch_.counts[expert] = position + 1;
      scratch_.lanes[expert] = 0;
    }
    return position;
  }

  FERRY_WORK void send_tile(int32_t tile, Filled filled) {
    const int32_t me = ctx_.node.rank;
    for_each(warp_, shape_.ranks,
             [&](int32_t rank) { send_run(ctx_, call_, me, tile, rank, scratch_.runs[rank].run); });
    ListEntry* const entries = opaque(call_.lists.in(ctx_.slot(me).data, shape_).entries_of(tile, shape_));
    for_each(warp_, kTileTokens * shape_.num_topk, [&](int32_t i) {
      if (i < filled.runs_end || i > filled.last_free) warp_.store(entries + i, bits_as<ListEntry>(scratch_.entries[i]));
    });
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  TopkSorter<Warp, false>& sorter_;
  const TileScratch scratch_;
};

}  // namespace ferry
