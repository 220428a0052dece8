// The send half of a combine on the fast path: it pushes the partials, or says where the rows lie.
#pragma once

#include "kernels/low_latency/fast/combine_form.hpp"
#include "kernels/reduce/direct_rows.hpp"

namespace ferry {

template <class Warp, class Rows, bool kTagged>
class FastPartialSender {
 public:
  FERRY_WORK FastPartialSender(FastStep<Warp>& step, const Rows& rows, const CombineCall& call,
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

  /// `begun` is the result of `FastStep::begin`. Returns false, in the whole block, if it gives up.
  FERRY_WORK bool run(bool begun, int32_t tasks) {
    if (!form_.pushes && call_.has_direct_rows()) return send_direct_rows(begun);
    if (form_.matches_weights()) save_weights();
    const RowChunks chunks(form_.direct() ? 0 : tasks, form_.row_pieces,
                           form_.groups ? kSumPieces : kCopyPieces, form_.workers.count);
    // Neighbouring tasks are for different ranks. So a block takes a run of them, and another in each pass,
    // or it would serve only one rank.
    const int32_t moved = (warp_.block_index() + warp_.lane()) * warp_.warps_per_block() +
                          warp_.warps_per_block() - 1 - warp_.warp_in_block();
    const int32_t turn = kTagged ? form_.workers.index
                                 : moved - small_quotient(moved, form_.workers.count) * form_.workers.count;
    // Tasks differ in size, so only the first passes are dealt out. Each lane fetches the task of one.
    const int32_t passes = small_quotient(max(chunks.items, 1) - 1, form_.workers.count) + 1;
    const int32_t dealt = min(Warp::kLanes, kTagged || passes <= 2 ? passes : passes >> 1);
    Tickets tickets(&ctx_.state.send_tickets, dealt * form_.workers.count, chunks.items);
    int32_t item = warp_.lane() < dealt ? warp_.lane() * form_.workers.count + turn : chunks.items;
    FERRY_ROLLED
    for (bool first = true;; first = false) {
      const int32_t index = chunks.row_of(item < chunks.items ? item : 0);
      const Task mine = item < chunks.items ? warp_.load(route_.tasks + index) : Task{};
      if (first && !open(begun)) return false;
      if (first && kTagged && warp_.index() != 0) delay_stores(warp_);
      if (!first) tickets.take(warp_);
      const int32_t offset = (item - index * chunks.per_row) * chunks.pieces * kPieceBytes;
      FERRY_ROLLED
      for (uint32_t lanes = warp_.ballot(mine.count > 0 && (mine.source != me_ || form_.own_rows_in_ring()));
           lanes != 0; lanes &= lanes - 1) {
        send_chunk(warp_.shuffle(mine, lowest_bit(lanes)), warp_.shuffle(offset, lowest_bit(lanes)),
                   chunks.pieces);
      }
      if (first) tickets.take(warp_);
      item = tickets.item(warp_);
      if (item >= chunks.items) break;
      if (warp_.lane() != 0) item = chunks.items;
    }
    if (form_.direct() && form_.weights() != nullptr) publish_weights(ctx_, call_);
    warp_.wake_peers();
    step_.end_sending(!kTagged, call_.signature, header_bits());
    return true;
  }

 private:
  /// The pieces that a warp copies at once, and those that it sums into a partial.
  static constexpr int32_t kCopyPieces = kTagged ? 1 : 14;
  static constexpr int32_t kSumPieces = kTagged ? 1 : 7;

  FERRY_WORK int32_t header_bits() const {
    return (form_.direct() ? CallHeader::kInPlace : 0) | (call_.halves.receives() ? 0 : CallHeader::kSplit);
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
                 (form_.once ? task.count : 1) * (kTagged ? call_.tagged.partial_bytes : form_.row_bytes));
    }
    const int32_t left = min(form_.row_bytes - offset, pieces * kPieceBytes) - warp_.lane() * 16;
    offset += warp_.lane() * 16;
    const bool several = form_.once || form_.groups;
    const Target mine = several && task.count > 1
                            ? route_.targets[task.first + min<int32_t>(warp_.lane(), task.count - 1)]
                            : Target{task.first, task.column};
    // The rows are loaded one after another, so the later ones come to L2 meanwhile.
    if (several && !kTagged && warp_.lane() > 0 && warp_.lane() < task.count) {
      warp_.prefetch_range(call_.input + mine.row * call_.input_stride + offset - warp_.lane() * 16,
                           left + warp_.lane() * 16);
    }
    const float weight = form_.weights() != nullptr ? form_.weights()[mine.row] : 1;
    const auto load = [&](auto& vectors, int32_t i) {
      const int32_t row = several ? warp_.shuffle(mine.row, i) : mine.row;
      vectors.load(call_.input + row * call_.input_stride + offset, left,
                   [&](const Vector* from) { return warp_.load_last(from); });
    };
    const auto store = [&](const auto& vectors, int32_t peer_index) {
      std::byte* to = form_.partial_at(task.source, task.token, peer_index);
      if (!kTagged) return vectors.store(warp_, to + offset, left);
      const TaggedLane tagged(warp_, vectors.at[0], offset, tag_of(ctx_.epoch));
      if (left > 0) tagged.store(warp_, to);
    };
    if (!form_.groups) {
      FERRY_ROLLED
      for (int32_t i = 0; i == 0 || (form_.once && i < task.count); ++i) {
        LaneVectors<kCopyPieces> vectors;
        load(vectors, i);
        store(vectors, form_.once ? warp_.shuffle(mine.column, i) : task.peer_index);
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
      const float weight = form_.matched_weight(token, form_.entry_of_lane(token));
      if (warp_.lane() < shape_.num_topk) {
        const_cast<float*>(call_.token_weights.values)[token * shape_.num_topk + warp_.lane()] = weight;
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
