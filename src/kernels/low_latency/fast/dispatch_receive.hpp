// The receive half of a dispatch on the fast path. The last warp of each block lays out the output: see
// dispatch_layout.hpp. The warps then share out the tokens that come here, in chunks.
#pragma once

#include "kernels/low_latency/fast/dispatch_layout.hpp"
#include "kernels/low_latency/fast/dispatch_send.hpp"
#include "kernels/paths.hpp"

namespace ferry {

template <class Warp>
class FastReceiver {
 public:
  /// `given` is the call as the kernel got it. `tagged` says whether this rank's own tokens are.
  FERRY_WORK FastReceiver(FastStep<Warp>& step, const DispatchCall& call, const DispatchCall& given,
                          bool tagged)
      : step_(step),
        ctx_(step.ctx),
        warp_(ctx_.warp),
        call_(call),
        plan_(call.plan),
        route_(call.plan.route),
        shape_(route_.shape),
        scratch_(*at_offset<LayoutScratch>(warp_.scratch(), 0)),
        layout_(step, call, given, tagged),
        me_(ctx_.node.rank),
        tagged_(tagged) {}

  /// Returns false, in the whole block, if it gives up. Otherwise it may clear `ok` in a warp that has
  /// failed.
  FERRY_WORK bool run(bool& ok) {
    step_.take_epoch();
    const bool leads = warp_.warp_in_block() == warp_.warps_per_block() - 1;
    if (leads) ok = (ctx_.halves.sends() || step_.begin()) && layout_.await_summaries() && layout_.lay_out();
    if (!warp_.sync_block(ok)) return false;

    // The last block comes too late for rows: it has planned, and has the header's fence too. After a few
    // tokens, so does the block that wrote the route.
    const int32_t late = warp_.num_blocks() < FastStep<Warp>::kManyBlocks ? 0 : (tagged_ ? 2 : 1);
    const Workers workers(warp_, warp_.warp_in_block(), late);
    if (!tagged_) layout_.write_what_no_token_does();
    if (!copy_tokens(workers, leads, ok)) return false;
    if (tagged_) layout_.write_what_no_token_does();
    // Only now is it certain that the general code will not count the call as well.
    layout_.count_call();
    return true;
  }

 private:
  /// A token that comes here.
  struct Incoming {
    int32_t source;
    int32_t token;
    int32_t number;  ///< Among those that come here, by source. In the rank layout that is its row.
  };

  /// Where it lies if it is not tagged. A lane has a column, and with it that top-k entry.
  struct InPacket {
    const std::byte* record = nullptr;
    const Packet::Entry* entry = nullptr;
  };

  /// A chunk of such a token.
  struct Work {
    Incoming incoming{};
    int32_t chunk = -1;  ///< Negative if there is none.
    /// Empty if this rank expects tagged tokens. A warp finds its first before the headers come.
    InPacket in_packet;
  };

  /// A token whose last chunk has been copied.
  struct Copied {
    Incoming incoming{kNobody, 0, 0};
    Packet::Entry entry{};
    int32_t row = 0;
  };

  /// Each rank starts with itself and goes on in turn, so that the links are used evenly.
  FERRY_WORK Incoming locate(int32_t number, int32_t tokens) const {
    number += scratch_.tokens_before[me_];
    if (number >= tokens) number -= tokens;
    int32_t source = -1;
    FERRY_ROLLED
    for (int32_t base = 0; base < shape_.ranks; base += Warp::kLanes) {
      source +=
          count_bits(warp_.ballot(scratch_.tokens_before[min(base + warp_.lane(), shape_.ranks)] <= number));
    }
    int32_t before = number - scratch_.tokens_before[source];
    FERRY_ROLLED
    for (int32_t tile = 0;; ++tile) {
      const uint32_t mask = layout_.mask_of(source, tile);
      // The lanes up to the token have no more than `before` bits below them.
      const int32_t lanes = count_bits(warp_.ballot(count_bits(mask & bits_below(warp_.lane())) <= before));
      before -= count_bits(mask);
      if (before < 0) return {source, tile * kTileTokens + lanes - 1, number};
    }
  }

  /// By rank, a warp has so few stores for each load that it would mostly wait for the link. So it describes
  /// a token while its next chunk is on its way.
  FERRY_WORK bool describes_later() const { return !tagged_ && !shape_.by_expert; }

  FERRY_WORK Work work_for(int32_t item, const RowChunks& chunks) const {
    if (item >= chunks.items) return {};
    const int32_t number = chunks.row_of(item);
    const Incoming incoming = locate(number, scratch_.tokens_before[shape_.ranks]);
    return {incoming, item - number * chunks.per_row, tagged_ ? InPacket{} : in_packet(incoming)};
  }

  FERRY_WORK InPacket in_packet(const Incoming& incoming) const {
    const Packet offsets(shape_, call_.summary, layout_.tokens_of(incoming.source), false);
    const std::byte* packet = packet_between(ctx_, call_, incoming.source, me_);
    return {packet + offsets.record_at(incoming.token, call_.record_bytes),
            reinterpret_cast<const Packet::Entry*>(packet + offsets.entries_at) +
                (incoming.token * shape_.num_topk + warp_.lane())};
  }

  /// Its results are those of `run`.
  FERRY_WORK bool copy_tokens(const Workers& workers, bool leads, bool& ok) {
    const RowChunks chunks(scratch_.tokens_before[shape_.ranks], call_.pieces.count, call_.pieces.max_chunk,
                           workers.count, true);
    Tickets tickets(&ctx_.state.tickets, workers.count, chunks.items);
    Work work = work_for(workers.index, chunks);
    // This rank's own tokens come first. They need no header, so they keep the memory busy while the headers
    // are on their way. That takes one more barrier, which is not worth it if each warp has only one item.
    const bool own_first = !tagged_ && ctx_.halves.sends() && chunks.items > workers.count;
    if (own_first && !warp_.sync_block(!leads || step_.await_own_blocks())) return false;
    Copied copied;
    FERRY_ROLLED
    for (bool has_headers = tagged_;;) {
      const bool has = work.chunk >= 0;
      if (!has_headers && (!own_first || leads || !has || work.incoming.source != me_)) {
        if (!warp_.sync_block(!leads || step_.await_headers(plan_.signature))) return false;
        // Unless tagged data is yet to come, the block has all that it waits for: see `FastStep::end`.
        if (leads && !layout_.any_tagged() && !ctx_.node.await_readers) warp_.let_next_kernel_start();
        has_headers = true;
      }
      if (!has && !describes_later()) return true;
      if (has) tickets.take(warp_);
      ok = gather(work, chunks, copied);
      if (!ok || !has) return true;
      if (!describes_later()) describe(copied);
      work = work_for(tickets.item(warp_), chunks);
    }
  }

  /// Copies a chunk, if there is one, to its token's rows. `copied` is the token of the chunk before, and
  /// then that of this one. A lane has a column, and with it the row that the column's top-k entry has here.
  FERRY_WORK bool gather(const Work& work, const RowChunks& chunks, Copied& copied) {
    const Incoming& incoming = work.incoming;
    const bool has = work.chunk >= 0;
    const bool last = work.chunk == chunks.per_row - 1;
    const bool tagged = has && layout_.batch_of(incoming.source) >= Summary::kTagged;
    const bool has_column = (shape_.by_expert || last) && warp_.lane() < shape_.num_topk;
    int32_t piece = work.chunk * chunks.pieces;
    const int32_t end = min(piece + chunks.pieces, call_.pieces.count);
    Packet::Entry entry{-1, 0, 0};
    int32_t row = incoming.number;
    // Tagged data is polled a piece at a time.
    FERRY_ROLLED
    for (bool ends = false; !ends;) {
      TokenChunk<RowPieces::kMaxChunk> chunk(call_, warp_.lane(), piece, tagged ? 1 : chunks.pieces);
      const LinkTrip trip(warp_);
      // As bits, because nvcc would wait here to take the entry's fields apart.
      auto bits = bits_as<uint64_t>(entry);
      if (tagged) {
        if (!poll(incoming, has_column, chunk, entry)) return false;
        bits = bits_as<uint64_t>(entry);
      } else if (has) {
        const InPacket from = tagged_ ? in_packet(incoming) : work.in_packet;
        if (has_column) bits = warp_.load_bits(from.entry);
        chunk.load(warp_, from.record, from.record + call_.fields[1].offset);
      }
      ends = !tagged || ++piece >= end;
      if (ends && describes_later()) describe(copied);
      if (!has) return true;
      trip.hold(warp_, !tagged && incoming.source != me_);
      entry = bits_as<Packet::Entry>(opaque(bits));
      if (shape_.by_expert && is_here(entry)) {
        row = scratch_.first_rows[incoming.source * shape_.experts_per_rank + local_expert(entry)] +
              entry.position;
      }
      FERRY_ROLLED
      for (uint32_t lanes = shape_.by_expert ? warp_.ballot(is_here(entry)) : 1; lanes != 0;
           lanes &= lanes - 1) {
        const int32_t to = shape_.by_expert ? warp_.shuffle(row, lowest_bit(lanes)) : row;
        chunk.store(warp_,
                    call_.fields[1].bytes > 0
                        ? call_.destination_for(to)
                        : Destination{call_.fields[0].output + to * call_.fields[0].bytes},
                    true);
      }
    }
    copied = {{last ? incoming.source : kNobody, incoming.token, incoming.number}, entry, row};
    return true;
  }

  FERRY_WORK bool poll(const Incoming& incoming, bool has_column, TokenChunk<RowPieces::kMaxChunk>& chunk,
                       Packet::Entry& entry) {
    const uint32_t tag = tag_of(ctx_.epoch);
    std::byte* from = ctx_.slot(me_).tagged + call_.tagged.offset_of(incoming.source, incoming.token);
    const TaggedVector place(chunk.offset);
    Tagged unit{{~0U, 0, 0}, tag};
    Tagged head = unit;
    Tagged tail = unit;
    Tagged scale = unit;
    FERRY_ROLLED
    for (Deadline deadline;;) {
      if (has_column) unit = warp_.load_atomic(at_offset<Tagged>(from, 0) + warp_.lane());
      if (chunk.left > 0) {
        head = warp_.load_atomic(place.head(from + call_.tagged.row_at));
        tail = warp_.load_atomic(place.tail(from + call_.tagged.row_at));
      }
      if (chunk.words_left > 0) {
        scale = warp_.load_atomic(at_offset<Tagged>(from, call_.tagged.scales_at) + chunk.word);
      }
      if (warp_.ballot(unit.tag != tag || head.tag != tag || tail.tag != tag || scale.tag != tag) == 0) break;
      if (!step_.keep_waiting(deadline, [&] { return incoming.source; })) return false;
    }
    entry = Packet::Entry::in(unit);
    chunk.vectors.at[0] = place.join(head, tail);
    chunk.scales[0] = scale.words[0];
    return true;
  }

  FERRY_WORK int32_t local_expert(const Packet::Entry& entry) const {
    return entry.expert - me_ * shape_.experts_per_rank;
  }
  FERRY_WORK bool is_here(const Packet::Entry& entry) const {
    return static_cast<uint32_t>(local_expert(entry)) < static_cast<uint32_t>(shape_.experts_per_rank);
  }

  /// Writes the token's task, and its ids, weights and sources.
  FERRY_WORK void describe(const Copied& copied) {
    const Incoming& incoming = copied.incoming;
    const Packet::Entry& entry = copied.entry;
    const int32_t row = copied.row;
    if (incoming.source == kNobody) return;
    const bool here = is_here(entry);
    const uint32_t lanes = warp_.ballot(here);
    const int32_t index = task_index(shape_, me_, incoming.source, incoming.token);
    const int32_t column = highest_bit(lanes);
    const int32_t rows = shape_.by_expert ? count_bits(lanes) : 1;
    if (shape_.by_expert && here) {
      if (plan_.weighted) plan_.out_weights[row] = entry.weight;
      warp_.store(route_.targets + index * shape_.num_topk + count_bits(lanes & bits_below(warp_.lane())),
                  {row, warp_.lane()});
    }
    if (!shape_.by_expert && warp_.lane() < shape_.num_topk) {
      layout_.write_cell(int64_t{row} * shape_.num_topk + warp_.lane(), here ? local_expert(entry) : -1,
                         here ? entry.weight : 0);
    }
    if (shape_.by_expert ? here : warp_.lane() == column) {
      plan_.write_source({row, warp_.lane()}, incoming.token);
    }
    const int32_t lower = count_bits(warp_.ballot(entry.expert >= 0 && local_expert(entry) < 0));
    const Task task{incoming.token,
                    static_cast<int16_t>(incoming.source),
                    static_cast<uint8_t>(shape_.peer_index(me_, lower)),
                    warp_.ballot(entry.expert >= 0 && !here) != 0,
                    rows > 1 ? index * shape_.num_topk : row,
                    static_cast<int16_t>(rows),
                    static_cast<int16_t>(column)};
    if (warp_.lane() != column) return;
    warp_.store(route_.tasks + index, task);
    if (incoming.source == me_) warp_.store(route_.own + incoming.token, task);
  }

  FastStep<Warp>& step_;
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const DispatchCall& call_;
  const PlanCall& plan_;
  const RouteView& route_;
  const Shape& shape_;
  const LayoutScratch& scratch_;
  FastLayout<Warp> layout_;
  const int32_t me_;
  const bool tagged_;
};

/// Returns whether the step is over for this warp. If not, `run_dispatch` goes on from `progress`.
template <class Warp, class Rows>
FERRY_WORK bool run_fast_dispatch(Warp& warp, const Rows& rows, const Node& node, const DispatchCall& given,
                                  FastPath path, StepProgress& progress) {
  if (!path.has(FastPath::kExists)) return false;
  const DispatchCall call = specialized(given, path);
  const bool tagged = path.has(FastPath::kTagged);
  FastStep<Warp> step(warp, node, call.plan.halves);
  auto scatter = rows.scatter(call);
  if (call.plan.halves.sends() && !FastSender(step, scatter, call, tagged).run()) return false;
  if (!call.plan.halves.receives()) return true;
  progress.sent = true;
  bool ok = true;
  if (FastReceiver(step, call, given, tagged).run(ok)) return step.end(ok, After::kLoads, false, progress);
  flush_link_bytes(step.ctx);
  return false;
}

}  // namespace ferry
