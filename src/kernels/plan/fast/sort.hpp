// The fast path of a source's planning: see `has_fast_sort`. It gives the same route and the same first round
// of lists as ../sort.hpp and ../lists.hpp, in a quarter of the instructions. A lane takes a token.
//
// The first pass over the ids only counts them, so the peers and the host get the counts early. The second
// sorts, numbers and lists them at once. All that is scattered goes to scratch memory, and from there to
// device memory in whole lines.
#pragma once

#include "common/tile_scratch.hpp"
#include "kernels/plan/lists.hpp"
#include "kernels/plan/sort.hpp"

namespace ferry {

/// How many warps sort on the fast path, or 0 if the call does not take it.
template <class Warp>
FERRY_WORK int32_t fast_sorters(const WarpContext<Warp>& ctx, const Shape& shape) {
  const Warp& warp = ctx.warp;
  if (!has_fast_sort(shape) || ctx.any_excluded()) return 0;
  const int32_t in_block = small_quotient(warp.scratch_bytes(), SortScratch::bytes(shape));
  // With so many experts that few warps have room, the general code is faster.
  if (4 * in_block < warp.warps_per_block()) return 0;
  // The last warp lays out the output meanwhile.
  return min(in_block * warp.num_blocks(), max(warp.num_warps() - 1, 1));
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
        scratch_(SortScratch::in(warp_.scratch(), warp_.warp_in_block(), shape_)) {}

  /// The first pass: fills the segment's histogram and masks.
  FERRY_WORK void count() {
    constexpr int32_t kTilesAhead = 4;
    const Part::Range tiles = sorter_.segment();
    if (tiles.begin >= tiles.end) return;
    for_each(warp_, shape_.experts, [&](int32_t expert) { scratch_.counts[expert] = 0; });
    FERRY_ROLLED
    for (int32_t tile = tiles.begin, ahead = tile; tile < tiles.end; ++tile) {
      FERRY_ROLLED
      for (; ahead < min(tile + kTilesAhead, tiles.end); ++ahead) sorter_.prefetch(ahead);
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
    FERRY_ROLLED
    for (int32_t tile = tiles.begin;; ++tile) {
      const Filled filled = tile < tiles.end ? sort_tile(tile) : Filled{};
      // Until its header has arrived, a peer may be writing a packet where the lists go.
      if (!wait_for_headers(ctx_)) return false;
      if (tile < min(tiles.end, call_.lists.tiles)) send_tile(tile, filled);
      if (tile + 1 >= tiles.end) return true;
    }
  }

 private:
  static constexpr int32_t kColumns = SortScratch::kMaxTopk;
  // A top-k entry's key is its rank, its column and its expert, from the upper bits down.
  static constexpr int kColumnShift = 16;
  static constexpr int kRankShift = 19;
  static constexpr int32_t kUnused = kMaxNodeRanks << kRankShift;

  using Words = int32_t[kColumns];

  /// A tile's list entries are those before `runs_end` and those after `last_free`.
  struct Filled {
    int32_t runs_end;
    int32_t last_free;
  };

  static FERRY_WORK int32_t expert_in(int32_t key) { return key & bits_below(kColumnShift); }
  static FERRY_WORK int32_t column_in(int32_t key) { return key >> kColumnShift & (kColumns - 1); }
  static FERRY_WORK TopkEntry entry_for(int32_t key, int32_t position) {
    return {position, static_cast<int16_t>(expert_in(key)), static_cast<int16_t>(column_in(key))};
  }

  FERRY_WORK int32_t tokens_in(int32_t tile) const {
    return min(kTileTokens, route_.tokens - tile * kTileTokens);
  }
  FERRY_WORK int64_t first_cell(int32_t token) const { return int64_t{token} * shape_.num_topk; }
  FERRY_WORK int32_t own_token(int32_t tile) const { return tile * kTileTokens + warp_.lane(); }

  /// Loads the experts of this lane's token, with -1 for none. Returns a bit for each column with a bad id.
  FERRY_WORK uint32_t load_experts(int32_t tile, Words& experts) const {
    return call_.wide_ids ? load_experts<int64_t>(tile, experts) : load_experts<int32_t>(tile, experts);
  }
  template <class Id>
  FERRY_WORK uint32_t load_experts(int32_t tile, Words& experts) const {
    const int32_t columns = own_token(tile) < route_.tokens ? shape_.num_topk : 0;
    const Id* row = static_cast<const Id*>(call_.routing) + first_cell(min(own_token(tile), route_.tokens));
    Id ids[kColumns];
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) ids[i] = i < columns ? row[i] : -1;
    uint32_t bad = 0;
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      experts[i] = shape_.has_expert(ids[i]) ? static_cast<int32_t>(ids[i]) : -1;
      bad |= experts[i] != ids[i] ? 1U << i : 0;
    }
    return bad;
  }

  FERRY_WORK void count_tile(int32_t tile) {
    auto* const masks = reinterpret_cast<uint32_t*>(scratch_.runs);
    for_each(warp_, shape_.ranks, [&](int32_t rank) { masks[rank] = 0; });
    warp_.sync();
    Words experts;
    const uint32_t bad = load_experts(tile, experts);
    FERRY_UNROLL_ALL
    for (const int32_t expert : experts) {
      if (expert < 0) continue;
      warp_.add(scratch_.counts + expert, 1);
      warp_.set_bits(masks + shape_.rank_of(expert), 1U << warp_.lane());
    }
    warp_.sync();
    for_each(warp_, shape_.ranks,
             [&](int32_t rank) { route_.masks[route_.mask_index(rank, tile)] = masks[rank]; });
    sorter_.note_bad_cell(own_token(tile), bad != 0 ? lowest_bit(bad) : ~0U);
    if (call_.expected_ranks != nullptr) sorter_.compare_ranks(tile, tokens_in(tile));
  }

  /// Batcher's merge sort, whose 19 steps do not depend on the keys.
  static FERRY_WORK void sort(Words& keys) {
    FERRY_UNROLL_ALL
    for (int32_t merged = 1; merged < kColumns; merged *= 2) {
      FERRY_UNROLL_ALL
      for (int32_t gap = kColumns / 2; gap > 0; gap /= 2) {
        FERRY_UNROLL_ALL
        for (int32_t i = 0; i < kColumns; ++i) {
          const int32_t other = (i + gap) % kColumns;
          const bool together = other > i && i / (2 * merged) == other / (2 * merged);
          if (gap > merged || !together || ((i & gap) != 0) != (gap < merged)) continue;
          const int32_t lower = min(keys[i], keys[other]);
          keys[other] = max(keys[i], keys[other]);
          keys[i] = lower;
        }
      }
    }
  }

  /// Writes the tile's part of the route, and leaves its lists in scratch memory.
  FERRY_WORK Filled sort_tile(int32_t tile) {
    Words keys;
    load_experts(tile, keys);
    int32_t before = 0;
    warp_.sync();
    const int32_t runs_end = for_each_run(
        warp_, shape_,
        [&](int32_t rank) {
          before = route_.masks_before[route_.mask_index(rank, tile)];
          return route_.masks[route_.mask_index(rank, tile)];
        },
        [&](int32_t rank, ListRun run) {
          scratch_.runs[rank] = {run, before};
        });
    warp_.sync();

    int32_t chosen = 0;
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      const int32_t expert = keys[i];
      chosen += expert >= 0 ? 1 : 0;
      keys[i] = expert >= 0 ? shape_.rank_of(expert) << kRankShift | i << kColumnShift | expert : kUnused;
    }
    if (own_token(tile) < route_.tokens) route_.chosen[own_token(tile)] = chosen;
    sort(keys);

    Words positions = {};
    if (shape_.by_expert) number_by_expert(keys, positions);
    Words firsts;  // In the tile's lists, of the token's entries on each one's rank.
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      const SortScratch::Run run = scratch_.runs[keys[i] < kUnused ? keys[i] >> kRankShift : 0];
      const int32_t earlier = count_bits(run.run.mask & bits_below(warp_.lane()));
      firsts[i] = run.run.first + earlier;
      if (!shape_.by_expert) positions[i] = run.before + earlier;
    }
    write_topk_entries(tile, keys, positions);
    return {runs_end, list(tile, keys, positions, firsts)};
  }

  /// An expert's top-k entries take consecutive positions, by token and then by column.
  FERRY_WORK void number_by_expert(const Words& keys, Words& positions) {
    const auto for_each_used = [&](auto visit) {
      FERRY_UNROLL_ALL
      for (int32_t i = 0; i < kColumns; ++i) {
        if (keys[i] < kUnused) visit(i, expert_in(keys[i]));
      }
      warp_.sync();
    };
    const uint32_t own = 1U << warp_.lane();
    uint32_t seen = 0;
    for_each_used(
        [&](int32_t /*i*/, int32_t expert) { seen |= warp_.set_bits(scratch_.lanes + expert, own); });
    const bool twice = warp_.ballot((seen & own) != 0) != 0;
    uint32_t lasts = 0;  // A bit for each entry that is its expert's last in the tile.
    for_each_used([&](int32_t i, int32_t expert) {
      const uint32_t lanes = scratch_.lanes[expert];
      positions[i] = scratch_.counts[expert] + count_bits(lanes & (own - 1));
      lasts |= lanes >> warp_.lane() == 1 ? 1U << i : 0;
    });
    // A bit cannot count an expert that a token has twice. Then the lanes take turns.
    FERRY_ROLLED
    for (int32_t turn = 0; turn < (twice ? Warp::kLanes : 1); ++turn) {
      for_each_used([&](int32_t i, int32_t expert) {
        if (twice ? turn != warp_.lane() : (lasts >> i & 1) == 0) return;
        if (twice) positions[i] = scratch_.counts[expert];
        scratch_.counts[expert] = positions[i] + 1;
        scratch_.lanes[expert] = 0;
      });
    }
  }

  FERRY_WORK void write_topk_entries(int32_t tile, const Words& keys, const Words& positions) {
    // With an odd stride, the lanes use different banks.
    constexpr int32_t kStride = kColumns + 1;
    auto* const staged = at_offset<Bits<TopkEntry>>(scratch_.entries, 0);
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      staged[warp_.lane() * kStride + i] = bits_as<Bits<TopkEntry>>(entry_for(keys[i], positions[i]));
    }
    warp_.sync();
    const int32_t index = warp_.lane() % kColumns;
    const int32_t tokens = index < shape_.num_topk ? tokens_in(tile) : 0;
    TopkEntry* const to = route_.topk_entries_of(tile * kTileTokens) + index;
    FERRY_UNROLL_ALL
    for (int32_t first = 0; first < kTileTokens; first += Warp::kLanes / kColumns) {
      const int32_t token = first + warp_.lane() / kColumns;
      if (token >= tokens) continue;
      warp_.store(to + token * shape_.num_topk, bits_as<TopkEntry>(staged[token * kStride + index]));
    }
    warp_.sync();
  }

  /// Returns the last entry that stays free.
  FERRY_WORK int32_t list(int32_t tile, const Words& keys, const Words& positions, const Words& firsts) {
    float weights[kColumns] = {};
    uint32_t followers = 0;
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      if (keys[i] == kUnused) continue;
      if (call_.weighted) weights[i] = call_.weights[first_cell(own_token(tile)) + column_in(keys[i])];
      if (i > 0 && (keys[i] ^ keys[max(i - 1, 0)]) >> kRankShift == 0) followers |= 1U << i;
    }
    const Scanned<int32_t> later = scan(warp_, count_bits(followers));
    const int32_t last = kTileTokens * shape_.num_topk - 1;
    FERRY_UNROLL_ALL
    for (int32_t i = 0; i < kColumns; ++i) {
      const ListLink link = link_at(followers, i, last - later.before, i);
      const ListEntry entry{entry_for(keys[i], positions[i]), weights[i], link.pack(ListLink::kNarrowWidth)};
      const int32_t index = (followers >> i & 1) != 0 ? link.next : firsts[i];
      if (keys[i] != kUnused) at_offset<Vector>(scratch_.entries, 0)[index] = bits_as<Vector>(entry);
    }
    warp_.sync();
    return last - later.total;
  }

  FERRY_WORK void send_tile(int32_t tile, Filled filled) {
    const int32_t me = ctx_.node.rank;
    for_each(warp_, shape_.ranks,
             [&](int32_t rank) { send_run(ctx_, call_, me, tile, rank, scratch_.runs[rank].run); });
    ListEntry* const to = opaque(call_.lists.in(ctx_.slot(me).data, shape_).entries_of(tile, shape_));
    FERRY_UNROLL_ALL
    for (int32_t column = 0; column < kColumns; ++column) {
      const int32_t i = column * Warp::kLanes + warp_.lane();
      if (column >= shape_.num_topk || (i >= filled.runs_end && i <= filled.last_free)) continue;
      warp_.store(to + i, bits_as<ListEntry>(at_offset<Vector>(scratch_.entries, 0)[i]));
    }
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  TopkSorter<Warp, false>& sorter_;
  const SortScratch scratch_;
};

}  // namespace ferry
