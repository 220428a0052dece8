// The part of planning that a source does alone: its routing becomes top-k entries, sorted within each token
// and numbered within each bin. Nothing here waits.
//
// The tokens are cut into segments of whole tiles, one warp each. A top-k entry's position among those
// for the same expert is the count in earlier segments, from a scan of the segments' histograms, plus
// the count before it in its own segment.
#pragma once

#include "kernels/plan/tile.hpp"
#include "kernels/primitives/steps.hpp"

namespace ferry {

/// The number that the kernels use for an expert id: across nodes, experts go by their ranks' positions.
template <bool kAcross, class Warp>
FERRY_WORK int32_t number_of(const WarpContext<Warp>& ctx, const Shape& shape, int32_t id) {
  if constexpr (!kAcross) return id;
  const int32_t rank = shape.rank_of(id);
  return id + (ctx.cluster().position_of[rank] - rank) * shape.experts_per_rank;
}

/// A top-k entry's index among its token's sorted entries, and how many of those there are.
struct SortedIndex {
  int32_t index = 0;
  int32_t on_node = 0;
  int32_t chosen = 0;
};

/// Counts the top-k entries that sort before this one. `number_at(column)` is negative for an unused column.
template <int kUnroll = 8, class NumberAt>
FERRY_WORK SortedIndex sorted_index_of(const Shape& shape, int32_t expert, int32_t column,
                                       NumberAt number_at) {
  const int32_t rank_begin = expert - shape.local_expert(expert);
  SortedIndex sorted;
  FERRY_UNROLL_BY(kUnroll)
  for (int32_t other = 0; other < shape.num_topk; ++other) {
    const int32_t number = number_at(other);
    const bool earlier_here =
        other < column && number >= rank_begin && number < rank_begin + shape.experts_per_rank;
    sorted.index += (number >= 0 && number < rank_begin) || earlier_here;
    sorted.on_node += number >= 0 && number < shape.node_ranks * shape.experts_per_rank;
    sorted.chosen += number >= 0;
  }
  return sorted;
}

/// Only the first bad id of a step is kept.
template <class Warp>
FERRY_WORK void note_bad_id(WarpContext<Warp>& ctx, const BadId& bad) {
  if (ctx.warp.add(&ctx.state.bad_ids, uint64_t{1}) == 0) ctx.state.bad_id = bad;
}

/// For one warp, after a barrier that follows `note_bad_id`.
template <class Warp>
FERRY_WORK void report_bad_id(WarpContext<Warp>& ctx) {
  Warp& warp = ctx.warp;
  Report& report = *ctx.node.report;
  if (warp.lane() == 0) report.bad_id = ctx.state.bad_id;
  warp.release();
  if (warp.lane() == 0) warp.signal(&report.bad_calls, ++ctx.state.bad_calls);
  warp.release();
}

template <class Warp, bool kAcross>
class TopkSorter {
 public:
  /// The experts that a warp scans at once.
  static constexpr int32_t kScanExperts = min(4, Warp::kLanes);

  /// The first `warps` take segments.
  FERRY_WORK TopkSorter(WarpContext<Warp>& ctx, const PlanCall& call, int32_t warps)
      : ctx_(ctx),
        warp_(ctx.warp),
        state_(ctx.state),
        call_(call),
        route_(call.route),
        shape_(call.route.shape) {
    const int32_t limit = min(warps, kHistogramEntries / shape_.expert_numbers());
    segment_tiles_ = max(1, ceil_div(route_.tiles(), limit));
    segments_ = ceil_div(route_.tiles(), segment_tiles_);
    first_tile_ = warp_.index() * segment_tiles_;
    end_tile_ = min(route_.tiles(), first_tile_ + segment_tiles_);
  }

  FERRY_WORK int32_t segment_tiles() const { return segment_tiles_; }
  /// This warp's tiles. Without any, the end is not above the beginning.
  FERRY_WORK Part::Range segment() const { return {first_tile_, end_tile_}; }

  /// Step 1: sorts this warp's segment, and fills its histogram and masks.
  FERRY_WORK void sort() {
    if (warp_.index() >= segments_) return;
    prefetch(first_tile_);
    int32_t* counts = histogram(warp_.index());
    for_each(warp_, shape_.expert_numbers(), [&](int32_t expert) { counts[expert] = 0; });
    for (int32_t tile = first_tile_; tile < end_tile_; ++tile) {
      if (tile + 1 < end_tile_) prefetch(tile + 1);
      for_each(warp_, shape_.ranks, [&](int32_t rank) { route_.masks[route_.mask_index(rank, tile)] = 0; });
      warp_.sync();
      const int32_t first = tile * kTileTokens;
      const int32_t tokens = min(kTileTokens, route_.tokens - first);
      if (shape_.is_map) {
        sort_map(first, tokens);
      } else if (Warp::kLanes > 1 && shape_.num_topk <= Warp::kLanes) {
        sort_ids<true>(first, tokens);
      } else {
        sort_ids<false>(first, tokens);
      }
      if (call_.expected_ranks != nullptr) compare_ranks(tile, tokens);
    }
  }

  /// Step 2, for the experts from `first` on. Calls `report(expert, count)` in one lane for each. Several
  /// lanes share an expert's segments.
  template <class Report>
  FERRY_WORK void scan_experts(int32_t first, Report report) {
    constexpr int32_t kParts = Warp::kLanes / kScanExperts;
    const int32_t expert = first + warp_.lane() % kScanExperts;
    const int32_t share = expert < shape_.expert_numbers() ? ceil_div(segments_, kParts) : 0;
    const int32_t begin = warp_.lane() / kScanExperts * share;
    const int32_t end = min(begin + share, segments_);
    int32_t own = 0;
    FERRY_UNROLL
    for (int32_t segment = begin; segment < end; ++segment) own += histogram(segment)[expert];
    int32_t sum = own;
    for (int32_t step = kScanExperts; step < Warp::kLanes; step *= 2) {
      const int32_t lower = warp_.shuffle(sum, max(warp_.lane() - step, 0));
      if (warp_.lane() >= step) sum += lower;
    }
    if (warp_.lane() >= Warp::kLanes - kScanExperts && expert < shape_.expert_numbers()) report(expert, sum);
    if (!shape_.by_expert) return;
    int32_t before = sum - own;
    constexpr int32_t kInFlight = 8;
    FERRY_ROLLED
    for (int32_t segment = begin; segment < end; segment += kInFlight) {
      int32_t counts[kInFlight];
      for (int32_t i = 0; i < kInFlight; ++i) {
        counts[i] = segment + i < end ? histogram(segment + i)[expert] : 0;
      }
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (segment + i < end) histogram(segment + i)[expert] = before;
        before += counts[i];
      }
    }
  }

  /// Step 2, for each rank: returns how many tokens go to it.
  FERRY_WORK int32_t scan_rank(int32_t rank) {
    return scan_range(
        warp_, route_.tiles(),
        [&](int32_t tile) { return count_bits(route_.masks[route_.mask_index(rank, tile)]); },
        [&](int32_t tile, int32_t before) { route_.masks_before[route_.mask_index(rank, tile)] = before; });
  }

  /// Step 3: gives each top-k entry of this warp's segment its position.
  FERRY_WORK void number() {
    for (int32_t tile = first_tile_; tile < end_tile_; ++tile) {
      const TileArrays arrays = arrays_of(tile);
      const int32_t* masks_before = opaque(route_.masks_before + route_.mask_index(0, tile));
      if (shape_.by_expert) {
        number_tile(tile, arrays, [&](bool valid, int32_t /*token*/, int32_t expert) {
          return next_position(arrays.counts, valid ? expert : -1);
        });
      } else {
        number_tile(tile, arrays, [&](bool /*valid*/, int32_t token, int32_t expert) {
          const int32_t rank = shape_.rank_of(expert);
          return masks_before[rank] + count_bits(arrays.masks[rank] & bits_below(token % kTileTokens));
        });
      }
    }
  }

  // The fast path shares the rest.

  FERRY_WORK int32_t* histogram(int32_t segment) const {
    return state_.histogram + int64_t{segment} * shape_.expert_numbers();
  }

  FERRY_WORK void prefetch(int32_t tile) const {
    if (shape_.is_map) return;
    const int64_t first = int64_t{tile} * kTileTokens * shape_.num_topk;
    const int32_t cells = min(kTileTokens, route_.tokens - tile * kTileTokens) * shape_.num_topk;
    warp_.prefetch(static_cast<const std::byte*>(call_.routing) + first * call_.id_bytes(),
                   cells * call_.id_bytes());
    if (call_.weighted) warp_.prefetch(call_.weights + first, cells * 4);
  }

  /// Notes if a sorted tile's tokens go to other ranks than the caller expects.
  FERRY_WORK void compare_ranks(int32_t tile, int32_t tokens) {
    const uint8_t* expected = call_.expected_ranks + int64_t{tile} * kTileTokens * shape_.ranks;
    bool differs = false;
    warp_.sync();
    for_each(warp_, tokens * shape_.ranks, [&](int32_t i) {
      const int32_t token = small_quotient(i, shape_.ranks);
      const int32_t position = ctx_.position_of(i - token * shape_.ranks);
      // The masks were set by atomic operations, which a plain load might not see.
      const int32_t mask =
          warp_.load_flag(reinterpret_cast<const int32_t*>(route_.masks + route_.mask_index(position, tile)));
      differs = differs || (((mask >> token & 1) != 0) != (expected[i] != 0) && !ctx_.excluded(position));
    });
    if (warp_.ballot(differs) != 0) warp_.signal(&state_.unexpected, ctx_.epoch);
  }

  /// `cell` counts from the token `first`, and is all ones if this lane found no bad id.
  FERRY_WORK void note_bad_cell(int32_t first, uint32_t cell) {
    if (cell == ~0U || call_.bad_ids == BadIds::kKnown) return;
    const auto token = static_cast<int32_t>(cell / shape_.num_topk);
    const auto column = static_cast<int32_t>(cell % shape_.num_topk);
    const int64_t id = call_.id_in(call_.routing, int64_t{first} * shape_.num_topk + cell);
    note_bad_id(ctx_, {first + token, column, id, shape_.experts});
  }

 private:
  static constexpr int32_t kMapRun = 16;

  FERRY_WORK int32_t number_of(int32_t id) const { return ferry::number_of<kAcross>(ctx_, shape_, id); }

  FERRY_WORK void set_chosen(int32_t token, int32_t on_node, int32_t anywhere) {
    route_.chosen_anywhere[token] = anywhere;
    if constexpr (kAcross) route_.chosen[token] = on_node;
  }

  /// Where the sorted entries of a tile are written and counted.
  struct TileArrays {
    TopkEntry* topk_entries;
    int32_t* counts;
    uint32_t* masks;
  };

  FERRY_WORK TileArrays arrays_of(int32_t tile) const {
    return {opaque(route_.topk_entries_of(tile * kTileTokens)), opaque(histogram(warp_.index())),
            opaque(route_.masks + route_.mask_index(0, tile))};
  }

  /// `token` counts from the start of the tile.
  FERRY_WORK void add_entry(const TileArrays& arrays, int32_t token, int32_t index, int32_t expert,
                            int32_t column) {
    warp_.store(arrays.topk_entries + (token * shape_.num_topk + index),
                {0, static_cast<int16_t>(expert), static_cast<int16_t>(column)});
    warp_.add(arrays.counts + expert, 1);
    warp_.set_bits(arrays.masks + shape_.rank_of(expert), 1U << token);
  }

  /// A lane takes an id. `kInLanes` says that all ids of a token fit the lanes.
  template <bool kInLanes>
  FERRY_WORK void sort_ids(int32_t first, int32_t tokens) {
    const int32_t num_topk = shape_.num_topk;
    const bool degraded = ctx_.any_excluded();
    const TileArrays arrays = arrays_of(first / kTileTokens);
    const std::byte* ids =
        opaque(static_cast<const std::byte*>(call_.routing) + int64_t{first} * num_topk * call_.id_bytes());
    const auto id_at = [&](int32_t token, int32_t column) {
      return call_.id_in(ids, token * num_topk + column);
    };
    const auto number_for = [&](int64_t id) {
      const auto expert = static_cast<int32_t>(id);
      return shape_.has_expert(id) && !(degraded && ctx_.expert_excluded(shape_, expert)) ? number_of(expert)
                                                                                          : -1;
    };

    uint32_t bad = ~0U;
    for_each_entry<kInLanes>(
        warp_, tokens, [&](int32_t /*token*/) { return num_topk; }, id_at,
        [&](bool valid, int32_t token, int32_t column, int64_t id) {
          if (id != -1 && !shape_.has_expert(id)) bad = min<uint32_t>(bad, token * num_topk + column);
          const int32_t expert = valid ? number_for(id) : -1;
          SortedIndex sorted;
          if constexpr (kInLanes) {
            sorted = sort_in_lanes(expert, column);
          } else if (valid) {
            sorted = sorted_index_of<1>(shape_, max(expert, 0), column,
                                        [&](int32_t other) { return number_for(id_at(token, other)); });
          }
          if (valid && column == 0) set_chosen(first + token, sorted.on_node, sorted.chosen);
          if (expert >= 0) add_entry(arrays, token, sorted.index, expert, column);
        });
    note_bad_cell(first, bad);
  }

  /// Collective: `sorted_index_of` for a token whose columns are in adjacent lanes.
  FERRY_WORK SortedIndex sort_in_lanes(int32_t expert, int32_t column) const {
    const int32_t first_lane = warp_.lane() - column;
    const uint32_t columns = ~0U >> (32 - shape_.num_topk);
    const uint32_t own_token = columns << first_lane;
    const int32_t rank = expert >= 0 ? shape_.rank_of(expert) : kMaxRanks;
    const int32_t key = rank * kMaxTopk + column;
    SortedIndex sorted;
    // A bit for each column that sorts before this one. Those beyond the last are of other tokens.
    constexpr int32_t kAtOnce = 8;
    uint32_t earlier = 0;
    FERRY_ROLLED
    for (int32_t base = (shape_.num_topk - 1) & -kAtOnce; base >= 0; base -= kAtOnce) {
      FERRY_UNROLL_ALL
      for (int32_t i = kAtOnce - 1; i >= 0; --i) {
        const int32_t other = warp_.shuffle(key, (first_lane + base + i) & (Warp::kLanes - 1));
        earlier = earlier << 1 | static_cast<uint32_t>(other - key) >> 31;
      }
    }
    sorted.index = count_bits(earlier & columns);
    sorted.chosen = count_bits(warp_.ballot(expert >= 0) & own_token);
    if constexpr (kAcross) sorted.on_node = count_bits(warp_.ballot(rank < shape_.node_ranks) & own_token);
    return sorted;
  }

  /// A lane takes a token. A map is already sorted, if its ranks are visited by position.
  FERRY_WORK void sort_map(int32_t first, int32_t tokens) {
    for_each(warp_, tokens, [&](int32_t i) {
      if constexpr (!kAcross) {
        return set_chosen(first + i, 0, choose_columns(first + i, 0, shape_.experts, 0));
      }
      int32_t on_node = 0;
      int32_t chosen = 0;
      for (int32_t position = 0; position < shape_.ranks; ++position) {
        const int32_t rank = ctx_.cluster().rank_at[position];
        const int32_t begin = rank * shape_.experts_per_rank;
        chosen = choose_columns(first + i, begin, begin + shape_.experts_on(rank), chosen);
        if (position < shape_.node_ranks) on_node = chosen;
      }
      set_chosen(first + i, on_node, chosen);
    });
  }

  /// Adds to a token's `chosen` top-k entries so far, and returns their new count.
  FERRY_WORK int32_t choose_columns(int32_t token, int32_t begin, int32_t end, int32_t chosen) {
    const uint8_t* row = static_cast<const uint8_t*>(call_.routing) + int64_t{token} * shape_.experts;
    const bool degraded = ctx_.any_excluded();
    const TileArrays arrays = arrays_of(token / kTileTokens);
    for (int32_t base = begin; base < end; base += kMapRun) {
      for (uint32_t bits = selected(row + base, end - base); bits != 0; bits &= bits - 1) {
        const int32_t column = base + lowest_bit(bits);
        if (degraded && ctx_.expert_excluded(shape_, column)) continue;
        add_entry(arrays, token % kTileTokens, chosen++, number_of(column), column);
      }
    }
    return chosen;
  }

  /// A bit for each of the next entries of a map's row, of which `left` remain.
  FERRY_WORK uint32_t selected(const uint8_t* entries, int32_t left) const {
    struct alignas(kMapRun) Run {
      uint8_t entries[kMapRun];
    };
    uint32_t bits = 0;
    if (left >= kMapRun && reinterpret_cast<uintptr_t>(entries) % kMapRun == 0) {
      const Run run = warp_.load(reinterpret_cast<const Run*>(entries));
      for (int32_t i = 0; i < kMapRun; ++i) bits |= static_cast<uint32_t>(run.entries[i] != 0) << i;
    } else {
      FERRY_ROLLED
      for (int32_t i = 0; i < min(left, int32_t{kMapRun}); ++i) {
        bits |= static_cast<uint32_t>(entries[i] != 0) << i;
      }
    }
    return bits;
  }

  /// `position_of(valid, token, expert)` is collective.
  template <class PositionOf>
  FERRY_WORK void number_tile(int32_t tile, const TileArrays& arrays, PositionOf position_of) {
    const int32_t first = tile * kTileTokens;
    const auto entry_at = [&](int32_t token, int32_t index) {
      return arrays.topk_entries + (token * shape_.num_topk + index);
    };
    for_each_entry(
        warp_, min(kTileTokens, route_.tokens - first),
        [&](int32_t token) { return route_.chosen_anywhere[first + token]; },
        [&](int32_t token, int32_t index) { return warp_.load(entry_at(token, index)); },
        [&](bool valid, int32_t token, int32_t index, TopkEntry topk_entry) {
          topk_entry.position = position_of(valid, token, topk_entry.expert);
          if (valid) warp_.store(entry_at(token, index), topk_entry);
        });
  }

  /// Lanes with the same expert take consecutive positions, in lane order. -1 takes none.
  FERRY_WORK int32_t next_position(int32_t* counts, int32_t expert) {
    const uint32_t same = warp_.match(expert);
    const int leader = lowest_bit(same);
    int32_t first = 0;
    if (expert >= 0 && warp_.lane() == leader) first = warp_.add(counts + expert, count_bits(same));
    warp_.sync();
    return warp_.shuffle(first, leader) + count_bits(same & bits_below(warp_.lane()));
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  State& state_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  int32_t segment_tiles_;
  int32_t segments_;
  int32_t first_tile_;
  int32_t end_tile_;
};

}  // namespace ferry
