// A source's own part of planning: its routing becomes sorted, numbered choices. Nothing here waits.
//
// The tokens are cut into segments of whole blocks, one worker each. A choice's position among those
// for the same expert is the count in earlier segments, from a scan of the segments' histograms, plus
// the count before it in its own segment.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// Calls `visit(valid, token, index)` in all lanes, for the first `counts[token]` choices of each token of a
/// block, in token order.
template <class Team, class Visit>
FERRY_WORK void for_each_choice(Team& team, const RouteView& route, const int32_t* counts, int32_t block,
                                Visit visit) {
  const int32_t first = block * kBlockTokens;
  const int32_t tokens = lesser(kBlockTokens, route.tokens - first);
  if constexpr (Team::kLanes == 1) {
    for (int32_t token = first; token < first + tokens; ++token) {
      for (int32_t index = 0; index < counts[token]; ++index) visit(true, token, index);
    }
  } else {
    static_assert(Team::kLanes == kBlockTokens);
    const int32_t chosen = team.lane() < tokens ? counts[first + team.lane()] : 0;
    const int32_t span = maximum(team, chosen);
    FERRY_ROLLED
    for (int32_t step = 0; step < span; ++step) {
      const int32_t i = step * Team::kLanes + team.lane();
      visit(i % span < team.shuffle(chosen, i / span), first + i / span, i % span);
    }
  }
}

/// The workers' number for one of the group's experts.
template <bool kAcross, class Team>
FERRY_WORK int32_t number_of(const Worker<Team>& worker, const Shape& shape, int32_t id) {
  if constexpr (!kAcross) return id;
  const int32_t rank = shape.rank_of(id);
  return id + (worker.cluster().position_of[rank] - rank) * shape.experts_per_rank;
}

/// A choice's place among its token's, and how many those are.
struct Standing {
  int32_t index = 0;
  bool leads = true;  ///< Whether it is the first on its rank.
  int32_t on_node = 0;
  int32_t chosen = 0;
};

/// Counts the choices that go before this one. `number_at(column)` is negative where nothing is chosen.
template <class NumberAt>
FERRY_WORK Standing standing_of(const Shape& shape, int32_t expert, int32_t column, NumberAt number_at) {
  const int32_t rank_begin = expert - shape.local_expert(expert);
  Standing standing;
  FERRY_UNROLL
  for (int32_t other = 0; other < shape.width; ++other) {
    const int32_t number = number_at(other);
    const bool earlier_here =
        other < column && number >= rank_begin && number < rank_begin + shape.experts_per_rank;
    standing.index += (number >= 0 && number < rank_begin) || earlier_here;
    standing.leads = standing.leads && !earlier_here;
    standing.on_node += number >= 0 && number < shape.node_ranks * shape.experts_per_rank;
    standing.chosen += number >= 0;
  }
  return standing;
}

/// The first of a step stands.
template <class Team>
FERRY_WORK void note_bad_id(Worker<Team>& worker, const BadId& bad) {
  if (worker.team.add(&worker.state.bad_ids, uint64_t{1}) == 0) worker.state.bad_id = bad;
}

/// For one worker, a barrier after the note.
template <class Team>
FERRY_WORK void report_bad_id(Worker<Team>& worker) {
  Team& team = worker.team;
  Report& report = *worker.node.report;
  if (team.lane() == 0) report.bad_id = worker.state.bad_id;
  team.release();
  if (team.lane() == 0) team.signal(&report.bad_calls, ++worker.state.bad_calls);
  team.release();
}

template <class Team, bool kAcross>
class Chooser {
 public:
  FERRY_WORK Chooser(Worker<Team>& worker, const PlanCall& call)
      : worker_(worker),
        team_(worker.team),
        state_(worker.state),
        call_(call),
        route_(call.route),
        shape_(call.route.shape) {
    const int32_t most = lesser(team_.workers(), kHistogramEntries / shape_.expert_numbers());
    segment_blocks_ = greater(1, ceil_div(route_.blocks(), most));
    segments_ = ceil_div(route_.blocks(), segment_blocks_);
    first_block_ = team_.worker() * segment_blocks_;
    end_block_ = lesser(route_.blocks(), first_block_ + segment_blocks_);
  }

  FERRY_WORK bool block_each() const { return segment_blocks_ == 1; }

  /// Step 1: sorts this worker's segment, and fills its histogram and masks.
  FERRY_WORK void sort() {
    if (team_.worker() >= segments_) return;
    int32_t* counts = histogram(team_.worker());
    for_each(team_, shape_.expert_numbers(), [&](int32_t expert) { counts[expert] = 0; });
    for (int32_t block = first_block_; block < end_block_; ++block) {
      for_each(team_, shape_.ranks, [&](int32_t rank) { route_.masks[route_.mask_index(rank, block)] = 0; });
      team_.sync();
      const int32_t first = block * kBlockTokens;
      const int32_t tokens = lesser(kBlockTokens, route_.tokens - first);
      if (shape_.is_map) {
        sort_map(first, tokens);
      } else if (call_.wide_ids) {
        sort_ids(static_cast<const int64_t*>(call_.routing), first, tokens);
      } else {
        sort_ids(static_cast<const int32_t*>(call_.routing), first, tokens);
      }
      if (call_.expected_ranks != nullptr) compare_ranks(block, tokens);
    }
  }

  /// Step 2, for each expert, in one lane: returns how often it was chosen.
  FERRY_WORK int32_t scan_expert(int32_t expert) {
    constexpr int32_t kInFlight = 16;
    int32_t sum = 0;
    for (int32_t first = 0; first < segments_; first += kInFlight) {
      int32_t counts[kInFlight];
      for (int32_t i = 0; i < kInFlight; ++i) {
        counts[i] = first + i < segments_ ? histogram(first + i)[expert] : 0;
      }
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (first + i < segments_) histogram(first + i)[expert] = sum;
        sum += counts[i];
      }
    }
    return sum;
  }

  /// Step 2, for each rank: returns how many tokens go to it.
  FERRY_WORK int32_t scan_rank(int32_t rank) {
    const int64_t first = route_.mask_index(rank, 0);
    return scan_range(
        team_, route_.blocks(), [&](int32_t block) { return count_bits(route_.masks[first + block]); },
        [&](int32_t block, int32_t before) { route_.masks_before[first + block] = before; });
  }

  /// Step 3: gives each choice of this worker's segment its position.
  FERRY_WORK void number() {
    for (int32_t block = first_block_; block < end_block_; ++block) {
      for_each_choice(team_, route_, route_.chosen_anywhere, block,
                      [&](bool valid, int32_t token, int32_t index) {
                        const int32_t expert = valid ? route_.choices_of(token)[index].expert : -1;
                        int32_t position = 0;
                        if (shape_.by_expert) {
                          position = next_position(expert);
                        } else if (valid) {
                          const int64_t mask = route_.mask_index(shape_.rank_of(expert), block);
                          position = route_.masks_before[mask] +
                                     count_bits(route_.masks[mask] & bits_below(token % kBlockTokens));
                        }
                        if (valid) route_.choices_of(token)[index].position = position;
                      });
    }
  }

 private:
  static constexpr int32_t kMapRun = 16;

  FERRY_WORK int32_t* histogram(int32_t segment) const {
    return state_.histogram + int64_t{segment} * shape_.expert_numbers();
  }

  FERRY_WORK int32_t number_of(int32_t id) const { return ferry::number_of<kAcross>(worker_, shape_, id); }

  FERRY_WORK void set_chosen(int32_t token, int32_t on_node, int32_t anywhere) {
    route_.chosen_anywhere[token] = anywhere;
    if constexpr (kAcross) route_.chosen[token] = on_node;
  }

  /// `leads`: whether it is the token's first choice on its rank.
  FERRY_WORK void choose(int32_t token, int32_t index, int32_t expert, int32_t column, bool leads) {
    team_.store(route_.choices_of(token) + index,
                {0, static_cast<int16_t>(expert), static_cast<int16_t>(column)});
    team_.add(histogram(team_.worker()) + expert, 1);
    if (!leads) return;
    team_.set_bits(route_.masks + route_.mask_index(shape_.rank_of(expert), token / kBlockTokens),
                   1U << token % kBlockTokens);
  }

  /// Notes if a sorted block's tokens go to other ranks than the caller expects.
  FERRY_WORK void compare_ranks(int32_t block, int32_t tokens) {
    const uint8_t* expected = call_.expected_ranks + int64_t{block} * kBlockTokens * shape_.ranks;
    bool differs = false;
    team_.sync();
    for_each(team_, tokens * shape_.ranks, [&](int32_t i) {
      const int32_t token = small_quotient(i, shape_.ranks);
      const int32_t position = worker_.position_of(i - token * shape_.ranks);
      // The masks were set by atomic operations, which a plain load might not see.
      const int32_t mask =
          team_.observe(reinterpret_cast<const int32_t*>(route_.masks + route_.mask_index(position, block)));
      differs = differs || (((mask >> token & 1) != 0) != (expected[i] != 0) && !worker_.absent(position));
    });
    if (team_.ballot(differs) != 0) team_.signal(&state_.unexpected, worker_.epoch);
  }

  /// A lane takes an id.
  template <class Id>
  FERRY_WORK void sort_ids(const Id* all_ids, int32_t first, int32_t tokens) {
    const int32_t width = shape_.width;
    const Id* ids = all_ids + int64_t{first} * width;
    const bool degraded = worker_.degraded();
    const auto in_range = [&](Id id) { return id >= 0 && id < shape_.experts; };
    const auto valid = [&](Id id) {
      return in_range(id) && !(degraded && worker_.lost(shape_, static_cast<int32_t>(id)));
    };

    // Checking apart also fetches the block with independent loads.
    int32_t bad = -1;
    FERRY_UNROLL
    for (int32_t i = team_.lane(); i < tokens * width; i += Team::kLanes) {
      if (ids[i] != -1 && !in_range(ids[i]) && bad < 0) bad = i;
    }
    if (bad >= 0 && call_.bad_ids != BadIds::kKnown) {
      note_bad_id(worker_, {first + bad / width, bad % width, ids[bad], shape_.experts});
    }

    for_each(team_, tokens * width, [&](int32_t i) {
      const int32_t column = i % width;
      const Id* row = ids + (i - column);
      const int32_t expert = valid(row[column]) ? number_of(static_cast<int32_t>(row[column])) : 0;
      const Standing standing = standing_of(shape_, expert, column, [&](int32_t other) {
        return valid(row[other]) ? number_of(static_cast<int32_t>(row[other])) : -1;
      });
      if (column == 0) set_chosen(first + i / width, standing.on_node, standing.chosen);
      if (valid(row[column])) choose(first + i / width, standing.index, expert, column, standing.leads);
    });
  }

  /// A lane takes a token. A map is sorted as it stands, if its ranks are taken by position.
  FERRY_WORK void sort_map(int32_t first, int32_t tokens) {
    for_each(team_, tokens, [&](int32_t i) {
      if constexpr (!kAcross) {
        return set_chosen(first + i, 0, choose_columns(first + i, 0, shape_.experts, 0));
      }
      int32_t on_node = 0;
      int32_t chosen = 0;
      for (int32_t position = 0; position < shape_.ranks; ++position) {
        const int32_t rank = worker_.cluster().rank_at[position];
        const int32_t begin = rank * shape_.experts_per_rank;
        chosen = choose_columns(first + i, begin, begin + shape_.experts_on(rank), chosen);
        if (position < shape_.node_ranks) on_node = chosen;
      }
      set_chosen(first + i, on_node, chosen);
    });
  }

  /// Adds to a token's `chosen` choices so far, and returns their new count.
  FERRY_WORK int32_t choose_columns(int32_t token, int32_t begin, int32_t end, int32_t chosen) {
    const uint8_t* row = static_cast<const uint8_t*>(call_.routing) + int64_t{token} * shape_.experts;
    const bool degraded = worker_.degraded();
    int32_t rank = -1;
    for (int32_t base = begin; base < end; base += kMapRun) {
      for (uint32_t bits = selected(row + base, end - base); bits != 0; bits &= bits - 1) {
        const int32_t column = base + lowest_bit(bits);
        if (degraded && worker_.lost(shape_, column)) continue;
        choose(token, chosen++, number_of(column), column, shape_.rank_of(column) != rank);
        rank = shape_.rank_of(column);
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
      const Run run = team_.load(reinterpret_cast<const Run*>(entries));
      for (int32_t i = 0; i < kMapRun; ++i) bits |= static_cast<uint32_t>(run.entries[i] != 0) << i;
    } else {
      FERRY_ROLLED
      for (int32_t i = 0; i < lesser(left, int32_t{kMapRun}); ++i) {
        bits |= static_cast<uint32_t>(entries[i] != 0) << i;
      }
    }
    return bits;
  }

  /// Lanes with the same expert take consecutive positions, in lane order. -1 takes none.
  FERRY_WORK int32_t next_position(int32_t expert) {
    const uint32_t same = team_.match(expert);
    const int leader = lowest_bit(same);
    int32_t first = 0;
    if (expert >= 0 && team_.lane() == leader) {
      first = team_.add(histogram(team_.worker()) + expert, count_bits(same));
    }
    team_.sync();
    return team_.shuffle(first, leader) + count_bits(same & bits_below(team_.lane()));
  }

  Worker<Team>& worker_;
  Team& team_;
  State& state_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  int32_t segment_blocks_;
  int32_t segments_;
  int32_t first_block_;
  int32_t end_block_;
};

}  // namespace ferry
