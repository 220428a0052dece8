// The receive half of a combine on the fast path: it sums each token's partials, or its rows in place.
#pragma once

#include "kernels/low_latency/fast/combine_form.hpp"
#include "kernels/reduce/direct_rows.hpp"

namespace ferry {

template <class Warp, class Rows, bool kTagged>
class FastTokenSummer {
 public:
  FERRY_WORK FastTokenSummer(FastStep<Warp>& step, const Rows& rows, const CombineCall& call,
                             const CombineForm<Warp, kTagged>& form)
      : step_(step),
        ctx_(step.ctx),
        warp_(ctx_.warp),
        rows_(rows),
        call_(call),
        form_(form),
        route_(call.route),
        shape_(route_.shape),
        me_(ctx_.node.rank) {}

  /// Returns false, in the whole block, if it gives up. Otherwise it may clear `ok` in a warp that has
  /// failed.
  FERRY_WORK bool run(bool& ok, Tuning tuning) {
    const RowChunks chunks(route_.tokens, form_.row_pieces, kTagged ? 1 : tuning.sum_pieces,
                           form_.workers.count);
    Tickets tickets(&ctx_.state.tickets, form_.workers.count, chunks.items);
    FERRY_ROLLED
    for (int32_t item = form_.workers.index;; item = tickets.item(warp_)) {
      const bool has = item < chunks.items;
      const int32_t number = chunks.row_of(has ? item : 0);
      // The last tokens come first, since their partials are the most likely to be in L2 still.
      const int32_t token = route_.tokens - 1 - number;
      const TopkEntry entry = has ? form_.entry_of_lane(token) : TopkEntry{};
      const float weight = has && form_.once ? token_weight(token, entry) : 1;
      const int32_t begin = (item - number * chunks.per_row) * chunks.pieces * kPieceBytes;
      TokenOperands operands;
      if (form_.pushes && has) operands = find_operands(token, entry, weight, {}, false);
      if (item == form_.workers.index &&
          !warp_.sync_block(ok && (warp_.warp_in_block() != 0 || await_headers()))) {
        return false;
      }
      if (!has) return true;
      tickets.take(warp_);
      if (!form_.pushes) {
        DirectRows direct_rows{};
        if (!(ok = await_direct_rows(entry, direct_rows))) return true;
        operands = find_operands(token, entry, weight, direct_rows, begin == 0);
      }
      const int32_t end = min(form_.row_bytes, begin + chunks.pieces * kPieceBytes);
      std::byte* output = call_.output + token * call_.row_bytes;
      ok = kTagged || form_.groups ? sum<1>(operands, begin, end, output)
                                   : sum<2>(operands, begin, end, output);
      if (!ok) return true;
    }
  }

 private:
  /// The operands of a token's sum that are loaded at once.
  static constexpr int32_t kOperands = 8;

  /// A token's operands, one for each `live` lane, in the order of their sum.
  struct TokenOperands {
    const std::byte* row = nullptr;
    float weight = 1;
    int32_t rank = 0;
    uint32_t live = 0;
    uint32_t group_ends = 0;
    uint32_t in_ring = 0;
  };

  static FERRY_WORK bool is_left_out(float weight) {
    return bits_of(weight) == CombineCall::TokenWeights::kLeftOut;
  }

  FERRY_WORK bool await_headers() {
    const int32_t mask =
        CallHeader::kTagged | CallHeader::kUnusual | (form_.pushes ? CallHeader::kInPlace : 0);
    return step_.await_headers(call_.signature, mask, kTagged ? CallHeader::kTagged : 0);
  }

  FERRY_WORK float token_weight(int32_t token, TopkEntry entry) const {
    if (form_.matches_weights() && call_.halves.sends()) return form_.matched_weight(token, entry);
    const float* values = call_.token_weights.values;
    return values != nullptr && entry.expert >= 0 ? values[token * shape_.num_topk + warp_.lane()] : 1;
  }

  /// Loads those of the lane's top-k entry. They stay empty if its rank sends none.
  FERRY_WORK bool await_direct_rows(TopkEntry entry, DirectRows& rows) {
    const int32_t expert = max<int32_t>(entry.expert, 0);
    const int32_t rank = shape_.rank_of(expert);
    FERRY_ROLLED
    for (Deadline deadline;;) {
      rows = load_direct_rows(ctx_, shape_, expert);
      const bool comes = entry.expert >= 0 && header_from(ctx_, rank).has(CallHeader::kDirect);
      const bool missing = comes && !is_of(rows.sequence, ctx_.epoch);
      if (!comes) rows = {};
      if (warp_.ballot(missing) == 0) return true;
      if (!step_.keep_waiting(deadline, [&] { return missing ? rank : kNobody; })) return false;
    }
  }

  /// `counts` says whether to add the rows that are read in place to the statistics.
  FERRY_WORK TokenOperands find_operands(int32_t token, TopkEntry entry, float weight,
                                         const DirectRows& direct_rows, bool counts) {
    const int32_t rank = entry.expert >= 0 ? shape_.rank_of(entry.expert) : -1;
    const uint32_t on_rank = form_.once ? 1U << warp_.lane() : warp_.match(rank);
    const bool first = lowest_bit(on_rank) == warp_.lane();
    TokenOperands operands{
        form_.partial_at(me_, token, form_.once ? warp_.lane() : shape_.peer_index(rank, warp_.lane())),
        weight, rank};
    // A tagged partial is awaited even if it is left out: see `After`.
    bool live = rank >= 0 && (kTagged || !is_left_out(weight));
    bool in_ring = true;
    if (form_.pushes) {
      in_ring = rank != me_ || form_.own_rows_in_ring();
      if (live && !in_ring) {
        const int64_t row =
            int64_t{route_.first_rows_of(me_)[shape_.local_bin_of(entry.expert)]} + entry.position;
        operands.row = call_.input + row * call_.input_stride;
        if (form_.weights() != nullptr) operands.weight = form_.weights()[row];
      }
    } else if (live && direct_rows.sequence != 0) {
      in_ring = false;
      operands.row = direct_rows.row(ctx_.node.windows[rank], entry.position);
      if (counts && (first || shape_.by_expert)) count_link(ctx_, rank, form_.row_bytes);
    } else if (live) {
      const RowOffsets& offsets = ctx_.own_head().row_offsets[rank];
      const int64_t row = int64_t{ctx_.own_head().first_rows[shape_.bin_of(entry.expert)]} + entry.position;
      const int64_t direct_offset = offsets.direct_offset;
      const int64_t stride = offsets.direct_stride;
      const int64_t weights_offset = form_.groups ? offsets.weights_offset : 0;
      in_ring = direct_offset == RowOffsets::kNotDirect && (rank != me_ || form_.own_rows_in_ring());
      if (!in_ring) {
        std::byte* window = ctx_.node.windows[rank];
        operands.row = (rank == me_ ? call_.input : window + direct_offset) + row * stride;
        if (weights_offset != 0) {
          delay_loads(warp_, rank != me_);
          operands.weight = (rank == me_ ? call_.weights : at_offset<float>(window, weights_offset))[row];
        }
        if (counts && (first || shape_.by_expert)) {
          count_link(ctx_, rank, form_.row_bytes + (weights_offset != 0 ? 4 : 0));
        }
      }
    }
    // Only by expert does a rank have several rows for a token, and a partial is their sum already.
    const bool several = form_.groups && shape_.by_expert && !in_ring;
    live = live && (first || several);
    operands.live = warp_.ballot(live);
    operands.group_ends = warp_.ballot(!several || highest_bit(on_rank) == warp_.lane());
    operands.in_ring = warp_.ballot(live && in_ring);
    return operands;
  }

  /// Sums the bytes from `begin` to `end` of a token's operands, `kPieces` pieces at a time.
  template <int kPieces>
  FERRY_WORK bool sum(const TokenOperands& operands, int32_t begin, int32_t end, std::byte* output) {
    constexpr int kLoads = kTagged ? 2 * kPieces : kPieces;
    const uint32_t tag = tag_of(ctx_.epoch);
    FERRY_ROLLED
    for (int32_t base = begin; base < end; base += kPieces * kPieceBytes) {
      // A lane beyond the end of the row repeats the work of the first, which spares the loads a condition.
      int32_t offsets[kPieces];
      for (int32_t piece = 0; piece < kPieces; ++piece) {
        const int32_t offset = base + piece * kPieceBytes + warp_.lane() * 16;
        offsets[piece] = offset < end ? offset : base;
      }
      const TaggedVector place(offsets[0]);
      decltype(rows_.vector_sum()) totals[kPieces];
      decltype(rows_.vector_sum()) groups[kPieces];
      Deadline deadline;
      FERRY_ROLLED
      for (uint32_t rest = operands.live; rest != 0;) {
        std::conditional_t<kTagged, Tagged, Vector> loaded[kOperands][kLoads] = {};
        const LinkTrip trip(warp_);
        uint32_t lanes = rest;
        FERRY_UNROLL_ALL
        for (int32_t i = 0; i < kOperands; ++i, lanes &= lanes - 1) {
          // A place beyond the last operand repeats the first, if it must have a tag.
          if (!kTagged && lanes == 0) continue;
          const std::byte* row = warp_.shuffle(operands.row, lowest_bit(lanes != 0 ? lanes : rest));
          for (int32_t load = 0; load < kLoads; ++load) {
            if constexpr (kTagged) {
              loaded[i][load] = warp_.load_atomic(load == 0 ? place.head(row) : place.tail(row));
            } else {
              loaded[i][load] = warp_.load_last(reinterpret_cast<const Vector*>(row + offsets[load]));
            }
          }
        }
        trip.hold(warp_, !form_.pushes && (rest & ~operands.in_ring) != 0);
        if constexpr (kTagged) {
          int32_t missing = -1;
          FERRY_UNROLL_ALL
          for (int32_t i = kOperands - 1; i >= 0; --i) {
            missing = loaded[i][0].tag != tag || loaded[i][1].tag != tag ? i : missing;
          }
          if (warp_.ballot(missing >= 0) != 0) {
            if (!step_.keep_waiting(deadline, [&] { return writer_of(operands, rest, missing); })) {
              return false;
            }
            continue;
          }
        }
        FERRY_UNROLL_ALL
        for (int32_t i = 0; i < kOperands; ++i, rest &= rest - 1) {
          if (rest == 0) break;
          const bool in_group = form_.once || (form_.groups && !kTagged);
          const float weight = in_group ? warp_.shuffle(operands.weight, lowest_bit(rest)) : 1;
          if (kTagged && form_.once && is_left_out(weight)) continue;
          for (int32_t piece = 0; piece < kPieces; ++piece) {
            auto& sum = in_group ? groups[piece] : totals[piece];
            if constexpr (kTagged) {
              sum.add(place.join(loaded[i][0], loaded[i][1]).words, weight);
            } else {
              sum.add(loaded[i][piece].words, weight);
            }
            if (!in_group || form_.once || (operands.group_ends >> lowest_bit(rest) & 1) == 0) continue;
            totals[piece].add_rounded(groups[piece]);
            groups[piece] = {};
          }
        }
      }
      for (int32_t piece = 0; piece < kPieces; ++piece) {
        if (form_.once) totals[piece].add_rounded(groups[piece]);
        Vector vector;
        totals[piece].round_into(vector.words);
        if (base + piece * kPieceBytes + warp_.lane() * 16 < end) {
          warp_.store_last(at_offset<Vector>(output, offsets[piece]), vector);
        }
      }
    }
    if (!kTagged && !form_.direct()) discard(operands, begin, end);
    return true;
  }

  /// The rank that writes the operand of the `index`-th lane of `lanes`, or nobody for a negative index.
  FERRY_WORK int32_t writer_of(const TokenOperands& operands, uint32_t lanes, int32_t index) const {
    FERRY_ROLLED
    for (int32_t i = 0; i < kOperands; ++i) lanes &= i < index ? lanes - 1 : lanes;
    const int32_t rank = warp_.shuffle(operands.rank, lanes != 0 ? lowest_bit(lanes) : 0);
    return index >= 0 ? rank : kNobody;
  }

  /// Nobody reads a partial again once it is summed. Dropping it from L2 saves the write to device memory.
  FERRY_WORK void discard(const TokenOperands& operands, int32_t begin, int32_t end) {
    warp_.sync();
    FERRY_ROLLED
    for (uint32_t lanes = operands.in_ring; lanes != 0; lanes &= lanes - 1) {
      const std::byte* row = warp_.shuffle(operands.row, lowest_bit(lanes));
      FERRY_ROLLED
      for (int32_t base = begin; base < end; base += Warp::kLanes * kLineBytes) {
        const int32_t line = base + warp_.lane() * static_cast<int32_t>(kLineBytes);
        if (line + kLineBytes <= end) warp_.discard_line(row + line);
      }
    }
  }

  FastStep<Warp>& step_;
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const Rows& rows_;
  const CombineCall& call_;
  const CombineForm<Warp, kTagged>& form_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
};

}  // namespace ferry
