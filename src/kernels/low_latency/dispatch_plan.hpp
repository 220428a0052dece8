// The lists of a packet, and the sender's part of the route. A few blocks make them in scratch memory while
// the others publish the rows. As in sort.hpp, a position comes from the histograms of segments, but here
// a lane takes a top-k entry and no step goes through device memory. Each block has a share of the tokens,
// and counts the top-k entries before that for itself, which is low-latency since they need no order.
#pragma once

#include "kernels/plan/sort.hpp"

namespace ferry {

template <class Warp, bool kAcross>
class PacketPlanner {
 public:
  FERRY_WORK PacketPlanner(WarpContext<Warp>& ctx, const PlanCall& call, Part share)
      : ctx_(ctx),
        warp_(ctx.warp),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        layout_(shape_, route_.tokens),
        scratch_(*at_offset<ListScratch>(warp_.scratch(), 0)),
        share_(share),
        experts_(shape_.ranks * shape_.experts_per_rank) {}

  /// For the whole block. It touches no slot, so it can run while the call waits for one. Only a
  /// fast-path warp gives up.
  FERRY_WORK bool count() {
    const Part::Range tokens = share_.of(route_.tokens, 1);
    first_ = tokens.begin * shape_.num_topk;
    topk_entries_ = tokens.end * shape_.num_topk;
    // A power of two, so that a top-k entry finds its segment by a shift.
    FERRY_ROLLED
    while (segments() > warp_.warps_per_block() || segments() * experts_ > ListScratch::kHistogramEntries)
      ++shift_;
    const bool ok = call_.repeats() ? recall() : read();
    struct alignas(16) Counts {
      int16_t of[8];
    };
    for_each_in_block(warp_, (segments() * experts_ + 7) >> 3,
                      [&](int32_t i) { reinterpret_cast<Counts*>(scratch_.histogram)[i] = {}; });
    for_each_in_block(warp_, experts_, [&](int32_t i) { scratch_.before[i] = 0; });
    for_each_in_block(warp_, shape_.ranks * layout_.tiles, [&](int32_t i) { scratch_.masks[i] = 0; });
    const bool in_range = warp_.sync_block(ok);
    if (!in_range && ctx_.fast_path) return false;
    if (!in_range && last() && warp_.warp_in_block() == 0) {
      report_bad_id(ctx_);
      if (warp_.lane() == 0) ctx_.state.bad_ids = 0;
    }
    if (warp_.warp_in_block() < segments()) count_segment(warp_.warp_in_block());
    for_each_in_block(warp_, first_, [&](int32_t i) {
      if (scratch_.experts[i] < 0) return;
      warp_.add(scratch_.before + scratch_.experts[i], 1);
      mark(i, scratch_.experts[i]);
    });
    return true;
  }

  /// For the whole block, a block barrier after `count`.
  FERRY_WORK void write(std::byte* packet) {
    int32_t* counts = at_offset<int32_t>(packet, layout_.counts_at);
    for_each_in_block(warp_, experts_, [&](int32_t expert) {
      const int32_t count = scan_expert(expert);
      if (last()) counts[shape_.count_index(shape_.rank_of(expert), shape_.local_expert(expert))] = count;
    });
    if (last() && warp_.warp_in_block() == warp_.warps_per_block() - 1) {
      for_each(warp_, shape_.ranks, [&](int32_t rank) { write_masks(packet, rank); });
    }
    warp_.sync_block(true);
    for_each_in_block(warp_, topk_entries_ - first_,
                      [&](int32_t i) { write_topk_entry(packet, first_ + i); });
  }

 private:
  /// The last share's block has seen all top-k entries.
  FERRY_WORK bool last() const { return share_.index == share_.count - 1; }
  FERRY_WORK int32_t segments() const { return (topk_entries_ - first_ + (1 << shift_) - 1) >> shift_; }
  FERRY_WORK int16_t* histogram(int32_t segment) const { return scratch_.histogram + segment * experts_; }
  FERRY_WORK uint32_t* masks(int32_t rank) const { return scratch_.masks + rank * layout_.tiles; }
  FERRY_WORK int32_t number(int32_t i) const { return kAcross ? scratch_.numbers[i] : scratch_.experts[i]; }

  FERRY_WORK void keep(int32_t i, int32_t expert, float weight) {
    scratch_.experts[i] = static_cast<int16_t>(expert);
    scratch_.weights[i] = weight;
    if constexpr (kAcross) {
      scratch_.numbers[i] = static_cast<int16_t>(expert < 0 ? -1 : number_of<true>(ctx_, shape_, expert));
    }
  }
  FERRY_WORK float weight_at(int32_t i) const { return call_.weighted ? call_.weights[i] : 0; }

  /// Returns whether this lane's ids were in range.
  FERRY_WORK bool read() {
    bool ok = true;
    for_each_in_block(warp_, topk_entries_, [&](int32_t i) {
      const float weight = i >= first_ ? weight_at(i) : 0;
      const int64_t id = call_.id_at(i);
      const bool bad = id < -1 || id >= shape_.experts;
      const auto expert = static_cast<int32_t>(bad ? -1 : id);
      keep(i, expert >= 0 && ctx_.expert_excluded(shape_, expert) ? -1 : expert, weight);
      if (bad && ok && last() && !ctx_.fast_path) {
        note_bad_id(ctx_, {i / shape_.num_topk, i % shape_.num_topk, id, shape_.experts});
      }
      ok = ok && !bad;
    });
    return ok;
  }

  /// A repeated dispatch finds its routing in the route.
  FERRY_WORK bool recall() {
    for_each_in_block(warp_, topk_entries_, [&](int32_t i) { keep(i, -1, 0); });
    warp_.sync_block(true);
    for_each_in_block(warp_, topk_entries_, [&](int32_t i) {
      const int32_t token = small_quotient(i, shape_.num_topk);
      if (i - token * shape_.num_topk >= route_.chosen_anywhere[token]) return;
      const TopkEntry topk_entry = warp_.load(route_.topk_entries + i);
      const int32_t first = ctx_.group_rank(shape_.rank_of(topk_entry.expert)) * shape_.experts_per_rank;
      const int32_t at = token * shape_.num_topk + topk_entry.column;
      keep(at, first + shape_.local_expert(topk_entry.expert), weight_at(at));
    });
    return true;
  }

  FERRY_WORK void mark(int32_t i, int32_t expert) {
    const auto token = static_cast<uint32_t>(small_quotient(i, shape_.num_topk));
    warp_.set_bits(masks(shape_.rank_of(expert)) + token / kTileTokens, 1U << token % kTileTokens);
  }

  /// Lanes with the same expert take consecutive positions, in lane order.
  FERRY_WORK void count_segment(int32_t segment) {
    const int32_t end = min(topk_entries_, first_ + ((segment + 1) << shift_));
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
        mark(i, expert);
      }
      warp_.sync();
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

  FERRY_WORK void write_masks(std::byte* packet, int32_t rank) {
    int32_t tokens = 0;
    FERRY_ROLLED
    for (int32_t tile = 0; tile < layout_.tiles; ++tile) {
      const uint32_t bits = masks(rank)[tile];
      at_offset<uint32_t>(packet, layout_.masks_at)[rank * layout_.tiles + tile] = bits;
      if (!call_.repeats()) route_.masks[route_.mask_index(ctx_.position_of(rank), tile)] = bits;
      tokens += count_bits(bits);
    }
    at_offset<int32_t>(packet, layout_.counts_at)[shape_.count_index(rank, shape_.experts_per_rank)] = tokens;
  }

  FERRY_WORK int32_t position_of(int32_t i, int32_t token, int32_t expert) const {
    if (shape_.by_expert) return histogram((i - first_) >> shift_)[expert] + scratch_.positions[i];
    const uint32_t* bits = masks(shape_.rank_of(expert));
    int32_t before = count_bits(bits[token / kTileTokens] & bits_below(token % kTileTokens));
    FERRY_ROLLED
    for (int32_t tile = 0; tile < token / kTileTokens; ++tile) before += count_bits(bits[tile]);
    return before;
  }

  FERRY_WORK void write_topk_entry(std::byte* packet, int32_t i) {
    const int32_t token = small_quotient(i, shape_.num_topk);
    const int32_t first = token * shape_.num_topk;
    const int32_t expert = scratch_.experts[i];
    const int32_t position = expert >= 0 ? position_of(i, token, expert) : 0;
    warp_.store(at_offset<Packet::Entry>(packet, layout_.entries_at) + i,
                {static_cast<int16_t>(expert), static_cast<int16_t>(position), scratch_.weights[i]});
    if (call_.repeats() || (expert < 0 && i != first)) return;

    const int32_t mine = max(number(i), 0);
    const SortedIndex sorted =
        sorted_index_of(shape_, mine, i - first, [&](int32_t column) { return number(first + column); });
    if (i == first) {
      route_.chosen_anywhere[token] = sorted.chosen;
      if constexpr (kAcross) route_.chosen[token] = sorted.on_node;
    }
    if (expert >= 0) {
      warp_.store(route_.topk_entries + first + sorted.index,
                  {position, static_cast<int16_t>(mine), static_cast<int16_t>(i - first)});
    }
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const PlanCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const Packet layout_;
  ListScratch& scratch_;
  const Part share_;
  const int32_t experts_;
  int32_t first_ = 0;         ///< Of the share's top-k entries.
  int32_t topk_entries_ = 0;  ///< Up to the end of the share.
  int32_t shift_ = 5;         ///< A segment has 2 to this power of top-k entries.
};

}  // namespace ferry
