// The lists of a parcel, and the sender's part of the route. A few crews make them in scratch memory while
// the others publish the rows. As in sort.hpp, a position comes from the histograms of segments, but here
// a lane takes a choice and no step goes through device memory. Each crew has a share of the tokens, and
// counts the choices before that for itself, which is quick since they need no order.
#pragma once

#include "kernels/plan/sort.hpp"

namespace ferry {

template <class Team, bool kAcross>
class ParcelLister {
 public:
  FERRY_WORK ParcelLister(Worker<Team>& worker, const PlanCall& call, Part share)
      : worker_(worker),
        team_(worker.team),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        layout_(shape_, route_.tokens),
        scratch_(*at_offset<ListScratch>(team_.scratch(), 0)),
        share_(share),
        experts_(shape_.ranks * shape_.experts_per_rank) {}

  /// For the whole crew. It touches no slot, so it can run while the call waits for one. Only a
  /// hasty worker gives up.
  FERRY_WORK bool count() {
    const Part::Stretch tokens = share_.of(route_.tokens, 1);
    first_ = tokens.begin * shape_.width;
    choices_ = tokens.end * shape_.width;
    // A power of two, so that a choice finds its segment by a shift.
    FERRY_ROLLED
    while (segments() > team_.mates() || segments() * experts_ > ListScratch::kHistogramEntries) ++shift_;
    const bool sound = call_.repeats() ? recall() : read();
    struct alignas(16) Counts {
      int16_t of[8];
    };
    for_each_in_crew(team_, (segments() * experts_ + 7) >> 3,
                     [&](int32_t i) { reinterpret_cast<Counts*>(scratch_.histogram)[i] = {}; });
    for_each_in_crew(team_, experts_, [&](int32_t i) { scratch_.before[i] = 0; });
    for_each_in_crew(team_, shape_.ranks * layout_.blocks, [&](int32_t i) { scratch_.masks[i] = 0; });
    const bool in_range = team_.rally(sound);
    if (!in_range && worker_.hasty) return false;
    if (!in_range && last() && team_.mate() == 0) {
      report_bad_id(worker_);
      if (team_.lane() == 0) worker_.state.bad_ids = 0;
    }
    if (team_.mate() < segments()) count_segment(team_.mate());
    for_each_in_crew(team_, first_, [&](int32_t i) {
      if (scratch_.experts[i] < 0) return;
      team_.add(scratch_.before + scratch_.experts[i], 1);
      mark(i, scratch_.experts[i]);
    });
    return true;
  }

  /// For the whole crew, a rally after `count`.
  FERRY_WORK void write(std::byte* parcel) {
    int32_t* counts = at_offset<int32_t>(parcel, layout_.counts_at);
    for_each_in_crew(team_, experts_, [&](int32_t expert) {
      const int32_t count = scan_expert(expert);
      if (last()) counts[shape_.count_index(shape_.rank_of(expert), shape_.local_expert(expert))] = count;
    });
    if (last() && team_.mate() == team_.mates() - 1) {
      for_each(team_, shape_.ranks, [&](int32_t rank) { write_masks(parcel, rank); });
    }
    team_.rally(true);
    for_each_in_crew(team_, choices_ - first_, [&](int32_t i) { write_choice(parcel, first_ + i); });
  }

 private:
  /// The last share's crew has seen all choices.
  FERRY_WORK bool last() const { return share_.index == share_.count - 1; }
  FERRY_WORK int32_t segments() const { return (choices_ - first_ + (1 << shift_) - 1) >> shift_; }
  FERRY_WORK int16_t* histogram(int32_t segment) const { return scratch_.histogram + segment * experts_; }
  FERRY_WORK uint32_t* masks(int32_t rank) const { return scratch_.masks + rank * layout_.blocks; }
  FERRY_WORK int32_t number(int32_t i) const { return kAcross ? scratch_.numbers[i] : scratch_.experts[i]; }

  FERRY_WORK void keep(int32_t i, int32_t expert, float weight) {
    scratch_.experts[i] = static_cast<int16_t>(expert);
    scratch_.weights[i] = weight;
    if constexpr (kAcross) {
      scratch_.numbers[i] = static_cast<int16_t>(expert < 0 ? -1 : number_of<true>(worker_, shape_, expert));
    }
  }
  FERRY_WORK float weight_at(int32_t i) const { return call_.weighted ? call_.weights[i] : 0; }

  /// Returns whether this lane's ids were in range.
  FERRY_WORK bool read() {
    bool sound = true;
    for_each_in_crew(team_, choices_, [&](int32_t i) {
      const float weight = i >= first_ ? weight_at(i) : 0;
      const int64_t id = call_.id_at(i);
      const bool bad = id < -1 || id >= shape_.experts;
      const auto expert = static_cast<int32_t>(bad ? -1 : id);
      keep(i, expert >= 0 && worker_.lost(shape_, expert) ? -1 : expert, weight);
      if (bad && sound && last() && !worker_.hasty) {
        note_bad_id(worker_, {i / shape_.width, i % shape_.width, id, shape_.experts});
      }
      sound = sound && !bad;
    });
    return sound;
  }

  /// A repeated dispatch finds its routing in the route.
  FERRY_WORK bool recall() {
    for_each_in_crew(team_, choices_, [&](int32_t i) { keep(i, -1, 0); });
    team_.rally(true);
    for_each_in_crew(team_, choices_, [&](int32_t i) {
      const int32_t token = small_quotient(i, shape_.width);
      if (i - token * shape_.width >= route_.chosen_anywhere[token]) return;
      const Choice choice = team_.load(route_.choices + i);
      const int32_t first = worker_.group_rank(shape_.rank_of(choice.expert)) * shape_.experts_per_rank;
      const int32_t at = token * shape_.width + choice.column;
      keep(at, first + shape_.local_expert(choice.expert), weight_at(at));
    });
    return true;
  }

  FERRY_WORK void mark(int32_t i, int32_t expert) {
    const auto token = static_cast<uint32_t>(small_quotient(i, shape_.width));
    team_.set_bits(masks(shape_.rank_of(expert)) + token / kBlockTokens, 1U << token % kBlockTokens);
  }

  /// Lanes with the same expert take consecutive positions, in lane order.
  FERRY_WORK void count_segment(int32_t segment) {
    const int32_t end = lesser(choices_, first_ + ((segment + 1) << shift_));
    int16_t* counts = histogram(segment);
    FERRY_ROLLED
    for (int32_t base = first_ + (segment << shift_); base < end; base += Team::kLanes) {
      const int32_t i = base + team_.lane();
      const int32_t expert = i < end ? scratch_.experts[i] : -1;
      const int32_t first = expert >= 0 ? counts[expert] : 0;
      const uint32_t same = team_.match(expert);
      team_.sync();
      if (expert >= 0) {
        scratch_.positions[i] = static_cast<int16_t>(first + count_bits(same & bits_below(team_.lane())));
        if (team_.lane() == lowest_bit(same)) counts[expert] = static_cast<int16_t>(first + count_bits(same));
        mark(i, expert);
      }
      team_.sync();
    }
  }

  FERRY_WORK int32_t scan_expert(int32_t expert) {
    constexpr int32_t kInFlight = 4;
    int32_t sum = scratch_.before[expert];
    FERRY_ROLLED
    for (int32_t first = 0; first < segments(); first += kInFlight) {
      int32_t counts[kInFlight];
      for (int32_t i = 0; i < kInFlight; ++i) {
        counts[i] = first + i < segments() ? histogram(first + i)[expert] : 0;
      }
      for (int32_t i = 0; i < kInFlight; ++i) {
        if (first + i < segments()) histogram(first + i)[expert] = static_cast<int16_t>(sum);
        sum += counts[i];
      }
    }
    return sum;
  }

  FERRY_WORK void write_masks(std::byte* parcel, int32_t rank) {
    int32_t tokens = 0;
    FERRY_ROLLED
    for (int32_t block = 0; block < layout_.blocks; ++block) {
      const uint32_t bits = masks(rank)[block];
      at_offset<uint32_t>(parcel, layout_.masks_at)[rank * layout_.blocks + block] = bits;
      if (!call_.repeats()) route_.masks[route_.mask_index(worker_.position_of(rank), block)] = bits;
      tokens += count_bits(bits);
    }
    at_offset<int32_t>(parcel, layout_.counts_at)[shape_.count_index(rank, shape_.experts_per_rank)] = tokens;
  }

  FERRY_WORK int32_t position_of(int32_t i, int32_t token, int32_t expert) const {
    if (shape_.by_expert) return histogram((i - first_) >> shift_)[expert] + scratch_.positions[i];
    const uint32_t* bits = masks(shape_.rank_of(expert));
    int32_t before = count_bits(bits[token / kBlockTokens] & bits_below(token % kBlockTokens));
    FERRY_ROLLED
    for (int32_t block = 0; block < token / kBlockTokens; ++block) before += count_bits(bits[block]);
    return before;
  }

  FERRY_WORK void write_choice(std::byte* parcel, int32_t i) {
    const int32_t token = small_quotient(i, shape_.width);
    const int32_t first = token * shape_.width;
    const int32_t expert = scratch_.experts[i];
    const int32_t position = expert >= 0 ? position_of(i, token, expert) : 0;
    team_.store(at_offset<Parcel::Entry>(parcel, layout_.entries_at) + i,
                {static_cast<int16_t>(expert), static_cast<int16_t>(position), scratch_.weights[i]});
    if (call_.repeats() || (expert < 0 && i != first)) return;

    const int32_t mine = greater(number(i), 0);
    const Standing standing =
        standing_of(shape_, mine, i - first, [&](int32_t column) { return number(first + column); });
    if (i == first) {
      route_.chosen_anywhere[token] = standing.chosen;
      if constexpr (kAcross) route_.chosen[token] = standing.on_node;
    }
    if (expert >= 0) {
      team_.store(route_.choices + first + standing.index,
                  {position, static_cast<int16_t>(mine), static_cast<int16_t>(i - first)});
    }
  }

  Worker<Team>& worker_;
  Team& team_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Parcel layout_;
  ListScratch& scratch_;
  const Part share_;
  const int32_t experts_;
  int32_t first_ = 0;    ///< Of the share's choices.
  int32_t choices_ = 0;  ///< Up to the end of the share.
  int32_t shift_ = 5;    ///< A segment has 2 to this power of choices.
};

}  // namespace ferry
