// The send half of a dispatch on the fast path. The last block plans the batch and sends its top-k entries.
// The one before it plans too, and does what the header need not wait for: it pushes a summary to each rank,
// and writes the route. The other blocks copy the rows, in one of two ways:
// - A few tokens are pushed to their ranks as tagged data, and the header goes out at once.
// - More tokens make a packet in this rank's slot, which the header follows after a fence.
#pragma once

#include "kernels/low_latency/dispatch_plan.hpp"
#include "kernels/low_latency/fast/chunks.hpp"
#include "kernels/low_latency/fast/step.hpp"

namespace ferry {

/// A chunk of a token: pieces of its row, and the words of its scales that go with them.
template <int kPieces>
struct TokenChunk {
  static constexpr int32_t kWords = (kPieces > 1 ? RowPieces::kMaxChunkWords : 32) / 32;

  FERRY_WORK TokenChunk(const DispatchCall& call, int32_t lane, int32_t first, int32_t pieces)
      : offset(first * kPieceBytes + lane * 16),
        left(min(static_cast<int32_t>(call.fields[0].bytes), (first + pieces) * kPieceBytes) - offset),
        word(first * call.pieces.words + lane),
        words_left(
            min(static_cast<int32_t>(call.fields[1].bytes) >> 2, (first + pieces) * call.pieces.words) -
            word) {}

  template <class Warp>
  FERRY_WORK void load(Warp& warp, const std::byte* row, const std::byte* row_scales, bool is_input = false) {
    vectors.load(row + offset, left,
                 [&](const Vector* from) { return is_input ? warp.load_last(from) : warp.load_once(from); });
    for (int32_t i = 0; i < kWords; ++i) {
      if (i * 32 < words_left) {
        scales[i] = warp.load_once(reinterpret_cast<const uint32_t*>(row_scales) + word + i * 32);
      }
    }
  }

  template <class Warp>
  FERRY_WORK void store(Warp& warp, const Destination& to, bool is_output = false) const {
    vectors.store(warp, to.data + offset, left, is_output);
    for (int32_t i = 0; i < kWords; ++i) {
      if (i * 32 < words_left) {
        warp.store_once(at_offset<uint32_t>(to.scales, (word + i * 32) * to.word_stride), scales[i]);
      }
    }
  }

  int32_t offset;  ///< Of this lane's first vector.
  int32_t left;
  int32_t word;
  int32_t words_left;
  LaneVectors<kPieces> vectors;
  uint32_t scales[kWords] = {};
};

template <class Warp, class Scatter>
class FastSender {
 public:
  FERRY_WORK FastSender(FastStep<Warp>& step, Scatter& scatter, const DispatchCall& call, bool tagged)
      : step_(step),
        ctx_(step.ctx),
        warp_(ctx_.warp),
        scatter_(scatter),
        call_(call),
        shape_(call.plan.route.shape),
        tokens_(call.plan.route.tokens),
        layout_(shape_, call.summary, tokens_, false),
        tagged_(tagged) {}

  /// Returns false, in the whole block, if it gives up.
  FERRY_WORK bool run() {
    const bool many = warp_.num_blocks() >= FastStep<Warp>::kManyBlocks;
    const int32_t from_last = warp_.num_blocks() - 1 - warp_.block_index();
    const bool sends_entries = from_last == 0;
    const bool writes_route = from_last == (many ? 1 : 0);
    const bool plans = sends_entries || writes_route;
    PacketPlanner<Warp, false> planner(ctx_, call_, {});
    if (plans) planner.start();
    const bool ok = warp_.warp_in_block() != warp_.warps_per_block() - 1 || step_.begin();

    const Workers workers(warp_, warp_.warp_in_block(), many ? 2 : 0);
    if (!(tagged_ ? push_rows(workers, ok) : write_rows(workers, ok))) return false;
    if (tagged_ && warp_.index() == 0) send_tagged_header(ctx_, call_.plan.signature, tokens_);
    if (plans) {
      planner.count(tokens_ | (tagged_ ? Summary::kTagged : 0), sends_entries, tagged_ || writes_route);
    }
    if (sends_entries) {
      planner.find_positions();
      send_entries(planner);
    }
    if (tagged_) warp_.wake_peers();
    step_.end_sending(!tagged_, call_.plan.signature, tokens_, true);
    if (writes_route) {
      // A release that followed them would wait until they have crossed the link.
      planner.send_summaries();
      warp_.wake_peers();
      if (!sends_entries) planner.find_positions();
      planner.write_route();
      flush_link_bytes(ctx_);
    }
    // After this the receive half may take over the scratch memory.
    if (writes_route || (tagged_ && sends_entries)) warp_.sync_block(true);
    return true;
  }

 private:
  FERRY_WORK std::byte* packet() const { return ctx_.slot(ctx_.node.rank).data; }
  FERRY_WORK std::byte* tagged_token(int32_t rank, int32_t token) const {
    return ctx_.slot(rank).tagged + call_.tagged.offset_of(ctx_.node.rank, token);
  }

  // In these two, the first loads are on their way while the block learns whether the slot is free.

  FERRY_WORK bool write_rows(const Workers& workers, bool ok) {
    // Quantising takes a piece at a time.
    const bool quantizes = call_.quantizer.active();
    const RowChunks chunks(tokens_, call_.pieces.count, quantizes ? 2 : call_.pieces.max_chunk,
                           workers.count);
    FERRY_ROLLED
    for (int32_t item = workers.index;; item += workers.count) {
      const bool has = item < chunks.items;
      const int32_t token = chunks.row_of(has ? item : 0);
      const Part part{item - token * chunks.per_row, chunks.per_row};
      TokenChunk<RowPieces::kMaxChunk> chunk(call_, warp_.lane(), has ? part.index * chunks.pieces : 0,
                                             chunks.pieces);
      if (has && !quantizes) {
        chunk.load(warp_, call_.fields[0].source(nullptr, token), call_.fields[1].source(nullptr, token),
                   true);
      }
      if (const int32_t next = quantizes ? item : item + workers.count; next < chunks.items) {
        scatter_.prefetch(chunks.row_of(next), {next - chunks.row_of(next) * chunks.per_row, chunks.per_row});
      }
      if (item == workers.index && !warp_.sync_block(ok)) return false;
      step_.take_epoch();
      if (!has) return true;
      const Destination record =
          call_.destination_at(packet() + layout_.record_at(token, call_.record_bytes));
      quantizes ? scatter_.scatter_part(nullptr, token, part, warp_.lane() == 0 ? record : Destination{})
                : chunk.store(warp_, record);
    }
  }

  FERRY_WORK bool push_rows(const Workers& workers, bool ok) {
    const RowChunks chunks(tokens_, call_.pieces.count, 1, workers.count);
    FERRY_ROLLED
    for (int32_t item = workers.index;; item += workers.count) {
      const bool has = item < chunks.items;
      const int32_t token = chunks.row_of(has ? item : 0);
      const int32_t piece = has ? item - token * chunks.per_row : 0;
      TokenChunk<1> chunk(call_, warp_.lane(), piece, 1);
      int64_t id = -1;
      if (has) {
        if (warp_.lane() < shape_.num_topk) id = call_.plan.id_at(token * shape_.num_topk + warp_.lane());
        std::byte* record = nullptr;
        if (call_.quantizer.active()) {
          record = ctx_.state.quantized + token * call_.record_bytes;
          scatter_.scatter_part(nullptr, token, {piece, chunks.per_row},
                                warp_.lane() == 0 ? call_.destination_at(record) : Destination{});
          warp_.sync();
        }
        chunk.load(warp_, call_.fields[0].source(record, token), call_.fields[1].source(record, token));
      }
      if (item == workers.index && !warp_.sync_block(ok)) return false;
      step_.take_epoch();
      if (!has) return true;

      const uint32_t tag = tag_of(ctx_.epoch);
      const int32_t rank = id >= 0 && id < shape_.experts ? shape_.rank_of(static_cast<int32_t>(id)) : -1;
      const bool first_on_rank = lowest_bit(warp_.match(rank)) == warp_.lane() && rank >= 0;
      std::byte* mine = tagged_token(max(rank, 0), token);
      if (first_on_rank && piece == 0) count_link(ctx_, rank, call_.tagged.token_bytes);
      if (item == workers.index) delay_stores(warp_);
      const TaggedLane tagged(warp_, chunk.vectors.at[0], chunk.offset, tag);
      FERRY_ROLLED
      for (uint32_t lanes = warp_.ballot(first_on_rank); lanes != 0; lanes &= lanes - 1) {
        std::byte* to = warp_.shuffle(mine, lowest_bit(lanes));
        if (chunk.left > 0) tagged.store(warp_, to + call_.tagged.row_at);
        if (chunk.words_left > 0) {
          warp_.store_atomic(at_offset<Tagged>(to, call_.tagged.scales_at) + chunk.word,
                             {{chunk.scales[0], 0, 0}, tag});
        }
      }
    }
  }

  FERRY_WORK void send_entries(PacketPlanner<Warp, false>& planner) {
    if (tagged_) delay_stores(warp_);
    planner.write_entries([&](int32_t token, int32_t column, Packet::Entry entry) {
      if (!tagged_) {
        return warp_.store(
            at_offset<Packet::Entry>(packet(), layout_.entries_at) + token * shape_.num_topk + column, entry);
      }
      FERRY_ROLLED
      for (int32_t rank = 0; rank < shape_.ranks; ++rank) {
        if (planner.goes_to(token, rank)) {
          warp_.store_atomic(at_offset<Tagged>(tagged_token(rank, token), 0) + column,
                             entry.tagged(tag_of(ctx_.epoch)));
        }
      }
    });
  }

  FastStep<Warp>& step_;
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const Shape& shape_;
  const int32_t tokens_;
  const Packet layout_;
  const bool tagged_;
};

}  // namespace ferry
