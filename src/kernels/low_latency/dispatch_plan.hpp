// Plans the sender's side of a low-latency dispatch: the summary for each rank, the position of each top-k
// entry, and the sender's part of the route. One block or a few do this in scratch memory, while the others
// copy the rows.
//
// The summaries come first, since the receivers' layout waits for them, and they need only atomic counts. By
// expert, a position then comes from the histograms of segments, as in plan/sort.hpp. Each block takes a
// share of the tokens, and counts the top-k entries before that share for itself.
#pragma once

#include "kernels/plan/sort.hpp"

namespace ferry {

/// The methods are for the whole block, but where they say otherwise, and come in this order.
template <class Warp, bool kAcross>
class PacketPlanner {
 public:
  FERRY_WORK PacketPlanner(WarpContext<Warp>& ctx, const DispatchCall& call, Part share)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call.plan),
        route_(call.plan.route),
        shape_(route_.shape),
        scratch_(*at_offset<PlanScratch>(warp_.scratch(), 0)),
        share_(share),
        words_(call.summary.words),
        experts_(shape_.ranks * shape_.experts_per_rank) {}

  /// Clears the counts while the first ids are on their way. A block barrier must follow.
  FERRY_WORK void start() {
    const Part::Range tokens = share_.of(route_.tokens, 1);
    first_ = tokens.begin * shape_.num_topk;
    end_ = tokens.end * shape_.num_topk;
    const int32_t own = warp_.warp_in_block() * Warp::kLanes + warp_.lane();
    if (!call_.repeats() && own < end_) first_id_ = call_.id_at(own);
    if (call_.weighted && own < end_) first_weight_ = call_.weights[own];
    // Those of later passes come to L2 meanwhile.
    if (const int32_t later = own * 16; later < end_ && !is_first(later)) {
      if (!call_.repeats() && !shape_.is_map) {
        warp_.prefetch_line(static_cast<const std::byte*>(call_.routing) + later * call_.id_bytes());
      }
      if (call_.weighted) warp_.prefetch_line(call_.weights + later);
    }
    for_each_in_block(warp_, shape_.ranks * words_, [&](int32_t i) { scratch_.summaries[i] = 0; });
    if (call_.repeats()) for_each_in_block(warp_, end_, [&](int32_t i) { keep(i, -1); });
    if (!shape_.by_expert) return;
    // A power of two, so that a top-k entry finds its segment by a shift.
    FERRY_ROLLED
    while (segments() > warp_.warps_per_block() || segments() * experts_ > PlanScratch::kHistogramEntries) {
      ++shift_;
    }
    for_each_in_block(warp_, (segments() * experts_ + 7) >> 3,
                      [&](int32_t i) { reinterpret_cast<Vector*>(scratch_.histogram)[i] = {}; });
    if (first_ > 0) for_each_in_block(warp_, experts_, [&](int32_t i) { scratch_.before[i] = 0; });
  }

  /// Makes the summaries, with `batch` as their batch word. Of the blocks that have them, one `reports` a bad
  /// id. If the block needs neither summaries nor positions by rank, it may leave out all that `counts`.
  FERRY_WORK void count(int32_t batch, bool reports, bool counts = true) {
    counts_ = counts;
    bool ok = true;
    for_each_in_block(warp_, end_, [&](int32_t i) { call_.repeats() ? recall(i) : read(i, reports, ok); });
    if (counts && warp_.warp_in_block() == warp_.warps_per_block() - 1) {
      for_each(warp_, shape_.ranks, [&](int32_t rank) {
        summary(rank)[Summary::batch_at(shape_)] = batch;
        summary(rank)[Summary::signature_at(shape_)] = Summary::word_for(call_.signature);
      });
    }
    if (!warp_.sync_block(ok) && reports && warp_.warp_in_block() == 0) {
      report_bad_id(ctx_);
      if (warp_.lane() == 0) ctx_.state.bad_ids = 0;
    }
  }

  /// Only the last share's block has seen all top-k entries.
  FERRY_WORK bool has_summaries() const { return share_.index == share_.count - 1; }
  /// For one lane. `rank` is in the group.
  FERRY_WORK int32_t* summary(int32_t rank) const { return scratch_.summaries + rank * words_; }

  /// Pushes those of this node's ranks, as tagged data. The last warps come first, since the first may
  /// be sending the header.
  FERRY_WORK void send_summaries() {
    const int32_t units = Summary{words_}.units();
    const int32_t first = (warp_.warps_per_block() - 1 - warp_.warp_in_block()) * Warp::kLanes;
    if (first < shape_.node_ranks * units) delay_stores(warp_);
    FERRY_ROLLED
    for (int32_t base = first; base < shape_.node_ranks * units;
         base += warp_.warps_per_block() * Warp::kLanes) {
      const int32_t i = base + warp_.lane();
      if (i >= shape_.node_ranks * units) continue;
      const int32_t rank = small_quotient(i, units);
      const int32_t unit = i - rank * units;
      if (ctx_.excluded(rank) || ctx_.to_skip(rank)) continue;
      const auto* words =
          reinterpret_cast<const uint32_t*>(summary(kAcross ? ctx_.group_rank(rank) : rank)) + unit * 3;
      warp_.store_atomic(at_offset<Tagged>(ctx_.slot(rank).tagged, 0) + ctx_.node.rank * units + unit,
                         {{words[0], words[1], words[2]}, tag_of(ctx_.epoch)});
      count_link(ctx_, rank, sizeof(Tagged));
    }
  }

  FERRY_WORK void find_positions() {
    if (!shape_.by_expert) return;
    if (warp_.warp_in_block() < segments()) count_segment(warp_.warp_in_block());
    warp_.sync_block(true);
    if (one_segment()) return;
    for_each_in_block(warp_, experts_, [&](int32_t expert) { scan_expert(expert); });
    warp_.sync_block(true);
  }

  /// Calls `write(token, column, entry)` in some lane for each top-k entry of the share.
  template <class Write>
  FERRY_WORK void write_entries(Write write) {
    for_each_in_block(warp_, end_ - first_, [&](int32_t offset) {
      const int32_t i = first_ + offset;
      const float weight = !call_.weighted || (first_ == 0 && is_first(i)) ? first_weight_ : call_.weights[i];
      const int32_t token = small_quotient(i, shape_.num_topk);
      const int32_t expert = scratch_.experts[i];
      const int32_t position =
          expert >= 0 && (counts_ || shape_.by_expert) ? position_of(i, token, expert) : 0;
      write(token, i - token * shape_.num_topk,
            Packet::Entry{static_cast<int16_t>(expert), static_cast<int16_t>(position), weight});
    });
  }

  /// For a call that does not repeat a route.
  FERRY_WORK void write_route() {
    for_each_in_block(warp_, end_ - first_, [&](int32_t offset) { write_route(first_ + offset); });
    if (!has_summaries() || warp_.warp_in_block() != warp_.warps_per_block() - 1) return;
    const int32_t tiles = route_.tiles();
    for_each(warp_, shape_.ranks * tiles, [&](int32_t i) {
      const int32_t rank = small_quotient(i, tiles);
      route_.masks[route_.mask_index(kAcross ? ctx_.position_of(rank) : rank, i - rank * tiles)] =
          masks(rank)[i - rank * tiles];
    });
  }

  /// For one lane.
  FERRY_WORK bool goes_to(int32_t token, int32_t rank) const {
    return (masks(rank)[static_cast<uint32_t>(token) / kTileTokens] >> token % kTileTokens & 1) != 0;
  }

 private:
  FERRY_WORK int32_t segments() const { return (end_ - first_ + (1 << shift_) - 1) >> shift_; }
  /// Whether a position within its segment is already the whole position.
  FERRY_WORK bool one_segment() const { return first_ == 0 && segments() <= 1; }
  FERRY_WORK int16_t* histogram(int32_t segment) const { return scratch_.histogram + segment * experts_; }
  FERRY_WORK uint32_t* masks(int32_t rank) const {
    return reinterpret_cast<uint32_t*>(summary(rank) + Summary::masks_at(shape_));
  }
  FERRY_WORK int32_t number(int32_t i) const { return kAcross ? scratch_.numbers[i] : scratch_.experts[i]; }
  /// Whether it is the top-k entry that this lane loaded in `start`.
  FERRY_WORK bool is_first(int32_t i) const { return i < warp_.warps_per_block() * Warp::kLanes; }

  FERRY_WORK void keep(int32_t i, int32_t expert) {
    scratch_.experts[i] = static_cast<int16_t>(expert);
    if constexpr (kAcross) {
      scratch_.numbers[i] = static_cast<int16_t>(expert < 0 ? -1 : number_of<true>(ctx_, shape_, expert));
    }
    if (expert < 0 || !counts_) return;
    const int32_t rank = shape_.rank_of(expert);
    const auto token = static_cast<uint32_t>(small_quotient(i, shape_.num_topk));
    const uint32_t bit = 1U << token % kTileTokens;
    warp_.add(summary(rank) + shape_.local_expert(expert), 1);
    if (shape_.by_expert && i < first_) warp_.add(scratch_.before + expert, 1);
    if ((warp_.set_bits(masks(rank) + token / kTileTokens, bit) & bit) == 0) {
      warp_.add(summary(rank) + shape_.experts_per_rank, 1);
    }
  }

  /// Clears `ok` if the id is out of range.
  FERRY_WORK void read(int32_t i, bool reports, bool& ok) {
    const int64_t id = is_first(i) ? first_id_ : call_.id_at(i);
    const bool bad = id < -1 || id >= shape_.experts;
    const auto expert = static_cast<int32_t>(bad ? -1 : id);
    keep(i, expert >= 0 && ctx_.expert_excluded(shape_, expert) ? -1 : expert);
    if (bad && ok && reports) {
      const int32_t token = small_quotient(i, shape_.num_topk);
      note_bad_id(ctx_, {token, i - token * shape_.num_topk, id, shape_.experts});
    }
    ok = ok && !bad;
  }

  /// A repeated dispatch finds its routing in the route, where a token's top-k entries are sorted.
  FERRY_WORK void recall(int32_t i) {
    const int32_t token = small_quotient(i, shape_.num_topk);
    if (i - token * shape_.num_topk >= route_.chosen_anywhere[token]) return;
    const TopkEntry entry = warp_.load(route_.topk_entries + i);
    const int32_t first_expert = ctx_.group_rank(shape_.rank_of(entry.expert)) * shape_.experts_per_rank;
    keep(token * shape_.num_topk + entry.column, first_expert + shape_.local_expert(entry.expert));
  }

  /// Lanes with the same expert take consecutive positions, in lane order.
  FERRY_WORK void count_segment(int32_t segment) {
    const int32_t end = min(end_, first_ + ((segment + 1) << shift_));
    int16_t* counts = histogram(segment);
    FERRY_ROLLED
    for (int32_t base = first_ + (segment << shift_); base < end; base += Warp::kLanes) {
      const int32_t i = base + warp_.lane();
      const int32_t expert = i < end ? scratch_.experts[i] : -1;
      const int32_t first = expert >= 0 ? counts[expert] : 0;
      const uint32_t same = warp_.match(expert);
      warp_.sync();
      if (expert >= 0) {
        scratch_.positions[i] = static_cast<int16_t>(first + count_bits(same & bits_below(warp_.lane())));
        if (warp_.lane() == lowest_bit(same)) counts[expert] = static_cast<int16_t>(first + count_bits(same));
      }
      warp_.sync();
    }
  }

  /// Turns the expert's count in each segment into its count before that segment.
  FERRY_WORK void scan_expert(int32_t expert) {
    constexpr int32_t kInFlight = 4;
    int32_t sum = first_ > 0 ? scratch_.before[expert] : 0;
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
  }

  FERRY_WORK int32_t position_of(int32_t i, int32_t token, int32_t expert) const {
    if (shape_.by_expert) {
      return scratch_.positions[i] + (one_segment() ? 0 : histogram((i - first_) >> shift_)[expert]);
    }
    const uint32_t* bits = masks(shape_.rank_of(expert));
    const auto tile = static_cast<int32_t>(static_cast<uint32_t>(token) / kTileTokens);
    int32_t before = count_bits(bits[tile] & bits_below(token - tile * kTileTokens));
    FERRY_ROLLED
    for (int32_t earlier = 0; earlier < tile; ++earlier) before += count_bits(bits[earlier]);
    return before;
  }

  FERRY_WORK void write_route(int32_t i) {
    const int32_t token = small_quotient(i, shape_.num_topk);
    const int32_t first = token * shape_.num_topk;
    if (number(i) < 0 && i != first) return;
    const int32_t mine = max(number(i), 0);
    const SortedIndex sorted =
        sorted_index_of<1>(shape_, mine, i - first, [&](int32_t column) { return number(first + column); });
    if (number(i) >= 0) {
      warp_.store(route_.topk_entries + first + sorted.index,
                  {position_of(i, token, scratch_.experts[i]), static_cast<int16_t>(mine),
                   static_cast<int16_t>(i - first)});
    }
    if (i != first) return;
    route_.chosen_anywhere[token] = sorted.chosen;
    if constexpr (kAcross) route_.chosen[token] = sorted.on_node;
    if (goes_to(token, ctx_.node.group_rank)) return;
    // The receive half writes the tasks of all other tokens.
    const int32_t me = ctx_.node.rank;
    const Task task{token,
                    static_cast<int16_t>(me),
                    static_cast<uint8_t>(shape_.peer_index(me, 0)),
                    sorted.on_node > 0,
                    0,
                    0,
                    0};
    warp_.store(route_.tasks + task_index(shape_, me, me, token), task);
    warp_.store(route_.own + token, task);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  PlanScratch& scratch_;
  const Part share_;
  const int32_t words_;  ///< Of a summary.
  const int32_t experts_;
  int32_t first_ = 0;  ///< The share's top-k entries, with `end_`.
  int32_t end_ = 0;
  int32_t shift_ = 5;  ///< A segment has 2 to this power of top-k entries.
  bool counts_ = true;
  int64_t first_id_ = -1;
  float first_weight_ = 0;
};

}  // namespace ferry
