// A combine on the fast path. The partials travel as in ../combine.hpp: tagged, through the ring, or not at
// all because the token's rank reads the rows in place. All sums are done in registers.
//
// `rows.vector_sum()` gives an FP32 sum of zero for one vector, with these methods:
//   add(words, weight)   adds a vector, with one rounding to FP32
//   add_rounded(sum)     rounds another sum to the row type, and adds that
//   round_into(words)    rounds the sum to the row type
#pragma once

#include "kernels/low_latency/fast/chunks.hpp"
#include "kernels/low_latency/fast/step.hpp"
#include "kernels/paths.hpp"
#include "kernels/reduce/direct_rows.hpp"

namespace ferry {

/// For the lanes that have a column. Reports an id that the dispatch lacked.
template <class Warp>
FERRY_OUT_OF_LINE float match_weight_slowly(WarpArgument<Warp> warp, const Node& node,
                                            const CombineCall& call, int32_t token) {
  if (warp.lane() >= call.route.shape.num_topk) return 0;
  WarpContext<Warp> ctx(warp, node, call.halves);
  return CombineInputs<Warp>(ctx, call).match_and_report(token, warp.lane());
}

template <class Warp, class Rows, bool kTagged>
class FastCombiner {
 public:
  /// `given` is the call as the kernel got it.
  FERRY_WORK FastCombiner(FastStep<Warp>& step, const Rows& rows, const CombineCall& call,
                          const CombineCall& given, FastPath path)
      : step_(step),
        ctx_(step.ctx),
        warp_(ctx_.warp),
        rows_(rows),
        call_(call),
        given_(given),
        route_(call.route),
        shape_(route_.shape),
        me_(ctx_.node.rank),
        row_bytes_(static_cast<int32_t>(call.row_bytes)),
        row_pieces_((row_bytes_ + kPieceBytes - 1) >> 9),
        once_(path.has(FastPath::kRoundsOnce)),
        groups_(path.has(FastPath::kSumsRows)),
        pushes_(kTagged || path.has(FastPath::kPushes)),
        // The first warp of each block waits for the slot and the headers, so it comes last.
        workers_(warp_, warp_.warps_per_block() - 1 - warp_.warp_in_block(), 0) {}

  /// Returns whether the step is over for this warp. `begun` is the result of `FastStep::begin`.
  FERRY_WORK bool run(bool begun, int32_t tasks, Tuning tuning, StepProgress& progress) {
    if (call_.halves.sends() && !send(begun, tasks)) return false;
    if (!call_.halves.receives()) return true;
    progress.sent = true;
    step_.take_epoch();
    bool ok = begun;
    // A discarded line must be gone before a peer may write it again.
    const After after = kTagged || direct() ? After::kLoads : After::kLoadsAndStores;
    if (receive(ok, tuning)) return step_.end(ok, after, direct(), progress);
    flush_link_bytes(ctx_);
    return false;
  }

 private:
  /// The pieces that a warp copies at once, and those that it sums into a partial.
  static constexpr int32_t kCopyPieces = kTagged ? 1 : 14;
  static constexpr int32_t kSumPieces = kTagged ? 1 : 7;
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
  FERRY_WORK bool direct() const { return !pushes_ && call_.direct_offset != RowOffsets::kNotDirect; }
  FERRY_WORK int32_t header_bits() const {
    return (direct() ? CallHeader::kInPlace : 0) | (call_.halves.receives() ? 0 : CallHeader::kSplit);
  }
  FERRY_WORK bool own_rows_in_ring() const { return kTagged || call_.halves.half != Halves::kWhole; }
  FERRY_WORK bool matches_weights() const { return once_ && call_.token_weights.given_ids != nullptr; }
  FERRY_WORK const float* weights() const { return groups_ ? call_.weights : nullptr; }
  FERRY_WORK std::byte* partial_at(int32_t rank, int32_t token, int32_t peer_index) const {
    return kTagged ? ctx_.slot(rank).tagged + call_.tagged.offset_of(token, peer_index)
                   : ctx_.slot(rank).data + call_.ring.record_offset({token, 0}, peer_index);
  }

  // The send half.

  FERRY_WORK bool send(bool begun, int32_t tasks) {
    if (!pushes_ && call_.has_direct_rows()) return send_direct_rows(begun);
    if (matches_weights()) save_weights();
    const RowChunks chunks(direct() ? 0 : tasks, row_pieces_, groups_ ? kSumPieces : kCopyPieces,
                           workers_.count);
    // Neighbouring tasks are for different ranks. So a block takes a run of them, and another in each pass,
    // or it would serve only one rank.
    const int32_t moved = (warp_.block_index() + warp_.lane()) * warp_.warps_per_block() +
                          warp_.warps_per_block() - 1 - warp_.warp_in_block();
    const int32_t turn =
        kTagged ? workers_.index : moved - small_quotient(moved, workers_.count) * workers_.count;
    // Tasks differ in size, so only the first passes are dealt out. Each lane fetches the task of one.
    const int32_t passes = small_quotient(max(chunks.items, 1) - 1, workers_.count) + 1;
    const int32_t dealt = min(Warp::kLanes, kTagged || passes <= 2 ? passes : passes >> 1);
    Tickets tickets(&ctx_.state.send_tickets, dealt * workers_.count, chunks.items);
    int32_t item = warp_.lane() < dealt ? warp_.lane() * workers_.count + turn : chunks.items;
    FERRY_ROLLED
    for (bool first = true;; first = false) {
      const int32_t index = chunks.row_of(item < chunks.items ? item : 0);
      const Task mine = item < chunks.items ? warp_.load(route_.tasks + index) : Task{};
      if (first && !open(begun)) return false;
      if (first && kTagged && warp_.index() != 0) delay_stores(warp_);
      if (!first) tickets.take(warp_);
      const int32_t offset = (item - index * chunks.per_row) * chunks.pieces * kPieceBytes;
      FERRY_ROLLED
      for (uint32_t lanes = warp_.ballot(mine.count > 0 && (mine.source != me_ || own_rows_in_ring()));
           lanes != 0; lanes &= lanes - 1) {
        send_chunk(warp_.shuffle(mine, lowest_bit(lanes)), warp_.shuffle(offset, lowest_bit(lanes)),
                   chunks.pieces);
      }
      if (first) tickets.take(warp_);
      item = tickets.item(warp_);
      if (item >= chunks.items) break;
      if (warp_.lane() != 0) item = chunks.items;
    }
    if (direct() && weights() != nullptr) publish_weights(ctx_, call_);
    warp_.wake_peers();
    step_.end_sending(!kTagged, call_.signature, header_bits());
    return true;
  }

  FERRY_WORK bool send_direct_rows(bool begun) {
    DirectRowsSender<Warp> sender(ctx_, call_);
    if (warp_.block_index() == 0) sender.start();
    if (!warp_.sync_block(begun)) return false;
    step_.take_epoch();
    if (warp_.block_index() == 0) sender.send(call_.signature, header_bits());
    step_.end_sending(false, call_.signature, header_bits());
    return true;
  }

  /// Once the slot is free, the first block sends what needs no partial.
  FERRY_WORK bool open(bool begun) {
    if (!warp_.sync_block(begun)) return false;
    step_.take_epoch();
    if (kTagged && warp_.index() == 0) send_tagged_header(ctx_, call_.signature, 0);
    if (!kTagged && warp_.block_index() == 0) {
      PeerRowOffsets<Warp>(ctx_, route_).send_from_block(own_row_offsets(ctx_, call_));
    }
    return true;
  }

  /// All lanes have the same task.
  FERRY_WORK void send_chunk(const Task& task, int32_t offset, int32_t pieces) {
    if (offset == 0 && warp_.lane() == 0) {
      count_link(ctx_, task.source,
                 (once_ ? task.count : 1) * (kTagged ? call_.tagged.partial_bytes : row_bytes_));
    }
    const int32_t left = min(row_bytes_ - offset, pieces * kPieceBytes) - warp_.lane() * 16;
    offset += warp_.lane() * 16;
    const bool several = once_ || groups_;
    const Target mine = several && task.count > 1
                            ? route_.targets[task.first + min<int32_t>(warp_.lane(), task.count - 1)]
                            : Target{task.first, task.column};
    // The rows are loaded one after another, so the later ones come to L2 meanwhile.
    if (several && !kTagged && warp_.lane() > 0 && warp_.lane() < task.count) {
      warp_.prefetch_range(call_.input + mine.row * call_.input_stride + offset - warp_.lane() * 16,
                           left + warp_.lane() * 16);
    }
    const float weight = weights() != nullptr ? weights()[mine.row] : 1;
    const auto load = [&](auto& vectors, int32_t i) {
      const int32_t row = several ? warp_.shuffle(mine.row, i) : mine.row;
      vectors.load(call_.input + row * call_.input_stride + offset, left,
                   [&](const Vector* from) { return warp_.load_last(from); });
    };
    const auto store = [&](const auto& vectors, int32_t peer_index) {
      std::byte* to = partial_at(task.source, task.token, peer_index);
      if (!kTagged) return vectors.store(warp_, to + offset, left);
      const TaggedLane tagged(warp_, vectors.at[0], offset, tag_of(ctx_.epoch));
      if (left > 0) tagged.store(warp_, to);
    };
    if (!groups_) {
      FERRY_ROLLED
      for (int32_t i = 0; i == 0 || (once_ && i < task.count); ++i) {
        LaneVectors<kCopyPieces> vectors;
        load(vectors, i);
        store(vectors, once_ ? warp_.shuffle(mine.column, i) : task.peer_index);
      }
      return;
    }
    decltype(rows_.vector_sum()) sums[kSumPieces];
    int32_t i = 0;
    FERRY_ROLLED
    do {
      // If these outlived the pass, nvcc would make the loads wait for each other.
      LaneVectors<kSumPieces> loaded;
      load(loaded, i);
      const float row_weight = warp_.shuffle(weight, i);
      FERRY_UNROLL_ALL
      for (int32_t piece = 0; piece < kSumPieces; ++piece) {
        sums[piece].add(loaded.at[piece].words, row_weight);
      }
    } while (++i < task.count);
    LaneVectors<kSumPieces> vectors;
    FERRY_UNROLL_ALL
    for (int32_t piece = 0; piece < kSumPieces; ++piece) sums[piece].round_into(vectors.at[piece].words);
    store(vectors, task.peer_index);
  }

  /// The caller may change its ids and weights before the receive half.
  FERRY_WORK void save_weights() {
    FERRY_ROLLED
    for (int32_t token = warp_.num_warps() - 1 - warp_.index(); token < route_.tokens;
         token += warp_.num_warps()) {
      const float weight = matched_weight(token, entry_of_lane(token));
      if (warp_.lane() < shape_.num_topk) {
        const_cast<float*>(call_.token_weights.values)[token * shape_.num_topk + warp_.lane()] = weight;
      }
    }
  }

  /// The token's top-k entries in the order of their sum, one for each lane. The expert of a lane with none
  /// is -1.
  FERRY_WORK TopkEntry entry_of_lane(int32_t token) const {
    const int32_t chosen = route_.chosen[token];
    TopkEntry entry = warp_.load(route_.topk_entries_of(token) + min(warp_.lane(), shape_.num_topk - 1));
    int32_t index = once_ ? chosen : warp_.lane();
    FERRY_ROLLED
    for (int32_t i = 0; once_ && i < chosen; ++i) {
      if (warp_.shuffle(int32_t{entry.column}, i) == warp_.lane()) index = i;
    }
    if (once_) entry = warp_.shuffle(entry, index % Warp::kLanes);
    if (index >= chosen) entry.expert = -1;
    return entry;
  }

  /// The weight that the caller's ids give the lane's column. They nearly always are the dispatch's.
  FERRY_WORK float matched_weight(int32_t token, TopkEntry entry) const {
    const CombineCall::TokenWeights& given = call_.token_weights;
    const int32_t cell = token * shape_.num_topk + min(warp_.lane(), shape_.num_topk - 1);
    const float weight = given.given_values[cell];
    if (warp_.ballot(warp_.lane() < shape_.num_topk &&
                     read_id(given.given_ids, given.wide_ids, cell) != entry.expert) != 0) {
      const float matched = match_weight_slowly<Warp>(warp_, ctx_.node, given_, token);
      warp_.sync();
      return matched;
    }
    return entry.expert >= 0 ? weight : float_of(CombineCall::TokenWeights::kLeftOut);
  }

  // The receive half.

  /// Returns false, in the whole block, if it gives up. Otherwise it may clear `ok` in a warp that has
  /// failed.
  FERRY_WORK bool receive(bool& ok, Tuning tuning) {
    const RowChunks chunks(route_.tokens, row_pieces_, kTagged ? 1 : tuning.sum_pieces, workers_.count);
    Tickets tickets(&ctx_.state.tickets, workers_.count, chunks.items);
    FERRY_ROLLED
    for (int32_t item = workers_.index;; item = tickets.item(warp_)) {
      const bool has = item < chunks.items;
      const int32_t number = chunks.row_of(has ? item : 0);
      // The last tokens come first, since their partials are the most likely to be in L2 still.
      const int32_t token = route_.tokens - 1 - number;
      const TopkEntry entry = has ? entry_of_lane(token) : TopkEntry{};
      const float weight = has && once_ ? token_weight(token, entry) : 1;
      const int32_t begin = (item - number * chunks.per_row) * chunks.pieces * kPieceBytes;
      TokenOperands operands;
      if (pushes_ && has) operands = find_operands(token, entry, weight, {}, false);
      if (item == workers_.index &&
          !warp_.sync_block(ok && (warp_.warp_in_block() != 0 || await_headers()))) {
        return false;
      }
      if (!has) return true;
      tickets.take(warp_);
      if (!pushes_) {
        DirectRows direct_rows{};
        if (!(ok = await_direct_rows(entry, direct_rows))) return true;
        operands = find_operands(token, entry, weight, direct_rows, begin == 0);
      }
      const int32_t end = min(row_bytes_, begin + chunks.pieces * kPieceBytes);
      std::byte* output = call_.output + token * call_.row_bytes;
      ok = kTagged || groups_ ? sum<1>(operands, begin, end, output) : sum<2>(operands, begin, end, output);
      if (!ok) return true;
    }
  }

  FERRY_WORK bool await_headers() {
    const int32_t mask = CallHeader::kTagged | CallHeader::kUnusual | (pushes_ ? CallHeader::kInPlace : 0);
    return step_.await_headers(call_.signature, mask, kTagged ? CallHeader::kTagged : 0);
  }

  FERRY_WORK float token_weight(int32_t token, TopkEntry entry) const {
    if (matches_weights() && call_.halves.sends()) return matched_weight(token, entry);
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
    const uint32_t on_rank = once_ ? 1U << warp_.lane() : warp_.match(rank);
    const bool first = lowest_bit(on_rank) == warp_.lane();
    TokenOperands operands{
        partial_at(me_, token, once_ ? warp_.lane() : shape_.peer_index(rank, warp_.lane())), weight, rank};
    // A tagged partial is awaited even if it is left out: see `After`.
    bool live = rank >= 0 && (kTagged || !is_left_out(weight));
    bool in_ring = true;
    if (pushes_) {
      in_ring = rank != me_ || own_rows_in_ring();
      if (live && !in_ring) {
        const int64_t row =
            int64_t{route_.first_rows_of(me_)[shape_.local_bin_of(entry.expert)]} + entry.position;
        operands.row = call_.input + row * call_.input_stride;
        if (weights() != nullptr) operands.weight = weights()[row];
      }
    } else if (live && direct_rows.sequence != 0) {
      in_ring = false;
      operands.row = direct_rows.row(ctx_.node.windows[rank], entry.position);
      if (counts && (first || shape_.by_expert)) count_link(ctx_, rank, row_bytes_);
    } else if (live) {
      const RowOffsets& offsets = ctx_.own_head().row_offsets[rank];
      const int64_t row = int64_t{ctx_.own_head().first_rows[shape_.bin_of(entry.expert)]} + entry.position;
      const int64_t direct_offset = offsets.direct_offset;
      const int64_t stride = offsets.direct_stride;
      const int64_t weights_offset = groups_ ? offsets.weights_offset : 0;
      in_ring = direct_offset == RowOffsets::kNotDirect && (rank != me_ || own_rows_in_ring());
      if (!in_ring) {
        std::byte* window = ctx_.node.windows[rank];
        operands.row = (rank == me_ ? call_.input : window + direct_offset) + row * stride;
        if (weights_offset != 0) {
          delay_loads(warp_, rank != me_);
          operands.weight = (rank == me_ ? call_.weights : at_offset<float>(window, weights_offset))[row];
        }
        if (counts && (first || shape_.by_expert)) {
          count_link(ctx_, rank, row_bytes_ + (weights_offset != 0 ? 4 : 0));
        }
      }
    }
    // Only by expert does a rank have several rows for a token, and a partial is their sum already.
    const bool several = groups_ && shape_.by_expert && !in_ring;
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
        trip.hold(warp_, !pushes_ && (rest & ~operands.in_ring) != 0);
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
          const bool in_group = once_ || (groups_ && !kTagged);
          const float weight = in_group ? warp_.shuffle(operands.weight, lowest_bit(rest)) : 1;
          if (kTagged && once_ && is_left_out(weight)) continue;
          for (int32_t piece = 0; piece < kPieces; ++piece) {
            auto& sum = in_group ? groups[piece] : totals[piece];
            if constexpr (kTagged) {
              sum.add(place.join(loaded[i][0], loaded[i][1]).words, weight);
            } else {
              sum.add(loaded[i][piece].words, weight);
            }
            if (!in_group || once_ || (operands.group_ends >> lowest_bit(rest) & 1) == 0) continue;
            totals[piece].add_rounded(groups[piece]);
            groups[piece] = {};
          }
        }
      }
      for (int32_t piece = 0; piece < kPieces; ++piece) {
        if (once_) totals[piece].add_rounded(groups[piece]);
        Vector vector;
        totals[piece].round_into(vector.words);
        if (base + piece * kPieceBytes + warp_.lane() * 16 < end) {
          warp_.store_last(at_offset<Vector>(output, offsets[piece]), vector);
        }
      }
    }
    if (!kTagged && !direct()) discard(operands, begin, end);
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
  const CombineCall& given_;
  const RouteView& route_;
  const Shape& shape_;
  const int32_t me_;
  const int32_t row_bytes_;
  const int32_t row_pieces_;
  const bool once_;
  const bool groups_;  ///< Whether a rank's rows for a token have weights, or may be several.
  const bool pushes_;  ///< Whether it serves only calls in which no peer's rows are read in place.
  const Workers workers_;
};

/// Brings some of this rank's rows to L2 while the call waits for its slot and its peers, since the experts'
/// weights may have pushed them out. Many rows that are pushed keep the memory busy anyway.
template <class Warp>
FERRY_WORK void prefetch_rows(Warp& warp, const CombineCall& call, int32_t first, int32_t end, bool pushes) {
  constexpr int32_t kMaxBytes = 2 << 20;
  constexpr int32_t kStep = 4096;
  const int64_t all = end * call.row_bytes;
  if (call.route.expert_rows > 0 || call.input_stride != call.row_bytes || (pushes && all > 2 * kMaxBytes)) {
    return;
  }
  const auto begin = static_cast<int32_t>(min<int64_t>(first * call.row_bytes, kMaxBytes));
  const auto bytes = static_cast<int32_t>(min<int64_t>(all, kMaxBytes));
  FERRY_ROLLED
  for (int32_t at = begin + (warp.num_warps() - 1 - warp.index()) * kStep; at < bytes;
       at += warp.num_warps() * kStep) {
    if (warp.lane() == 0) warp.prefetch_range(call.input + at, min(kStep, bytes - at));
  }
}

/// Returns whether the step is over for this warp. If not, `run_combine` goes on from `progress`.
template <class Warp, class Rows>
FERRY_WORK bool run_fast_combine(Warp& warp, const Rows& rows, const Node& node, const CombineCall& given,
                                 Tuning tuning, FastPath path, StepProgress& progress) {
  if (!path.has(FastPath::kExists)) return false;
  CombineCall call = specialized<LowLatencyFastPath>(given);
  const RouteTotals totals = *call.route.totals;
  FastStep<Warp> step(warp, node, call.halves);
  // The first rows need not wait for the totals: a rank nearly always has two for each of its tokens.
  const bool prefetches = !path.has(FastPath::kTagged) && call.halves.sends();
  const auto likely_rows = static_cast<int32_t>(min<int64_t>(call.rows, 2 * call.route.tokens));
  if (prefetches) prefetch_rows(warp, call, 0, likely_rows, path.has(FastPath::kPushes));
  const bool begun = warp.warp_in_block() != 0 || step.begin();
  if (prefetches) prefetch_rows(warp, call, likely_rows, totals.used_rows, path.has(FastPath::kPushes));
  if (totals.dropped != 0 || totals.max_tokens > call.low_latency_tokens) return false;
  call.signature |= totals.origin;
  // Only the route knows whether the other ranks have few tokens too.
  if (path.has(FastPath::kTagged) && totals.max_tokens <= call.tagged.tokens) {
    return FastCombiner<Warp, Rows, true>(step, rows, call, given, path)
        .run(begun, totals.tasks, tuning, progress);
  }
  return FastCombiner<Warp, Rows, false>(step, rows, call, given, path)
      .run(begun, totals.tasks, tuning, progress);
}

}  // namespace ferry
