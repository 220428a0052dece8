// A combine of small batches. Every token has a place of its own in its rank's ring, so the send half writes
// all partials at once, and the header after them stands for all their flags.
//
// Across nodes each rank mails its partials for another node in one packet, and the token's rank sums those
// of each node as a group, which gives the bits of a node's sum. A rank whose partials outgrow a message
// declines.
#pragma once

#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/work_split.hpp"
#include "kernels/reduce/operands.hpp"
#include "kernels/reduce/saved_inputs.hpp"

namespace ferry {

template <class Warp, class Reducer, bool kAcross>
class LowLatencyCombiner {
 public:
  FERRY_WORK LowLatencyCombiner(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call,
                                Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        operands_(ctx, call, own_rows_in_ring()),
        packets_(ctx, call.route),
        me_(ctx.node.rank),
        part_bytes_(tuning.part_bytes),
        max_tokens_(call.route.totals->max_tokens),
        tasks_(call.route.totals->tasks),
        overflow_mark_(overflow_mark(ctx, call.route)) {}

  /// All ranks know this from the route.
  FERRY_WORK bool applies() const { return max_tokens_ <= call_.low_latency_tokens; }

  /// Returns false if this warp knows that the call has failed.
  FERRY_WORK bool send() {
    const TaskRange range = own_range();
    const Task first = task_at(range.first, range);
    const bool copies = call_.input_copy != nullptr && (call_.copies_always || kAcross || !applies());
    if (ctx_.fast_path && copies) return false;
    bool ok = warp_.sync_block(warp_.warp_in_block() != warp_.warps_per_block() - 1 || ctx_.begin());
    if (ok && call_.matches_weights()) CombineInputs<Warp>(ctx_, call_).match_weights();
    ok = ok && (!applies() || send_partials(range, first)) && (!copies || copy_input());
    if (ctx_.fast_path && !ok) return false;
    reducer_.flush();
    end_sending(ctx_, [&] {
      int32_t ready_tokens = applies() ? 0 : CallHeader::kFallBack;
      if constexpr (kAcross) {
        if (applies()) ready_tokens = send_packets();
      }
      ctx_.send_header(signature(), ready_tokens);
    });
    return ok;
  }

  /// For all warps, whether or not they are `ok` so far.
  FERRY_WORK Mode receive(bool ok) {
    const WorkSplit split(route_.tokens, max_parts(call_.row_bytes, part_bytes_), warp_.index(),
                          warp_.num_warps());
    WorkItem item = split.item(0);
    if (item.row >= 0 && item.part.index == 0 && warp_.lane() == 0) {
      warp_.prefetch_line(route_.chosen + item.row);
      warp_.prefetch_line(route_.topk_entries_of(item.row));
    }
    if (warp_.index() == warp_.num_warps() - 1) operands_.row_offsets.prefetch();
    const Mode mode = agree_on_mode<kAcross>(
        ctx_, route_, call_.wait_ns, ok,
        [&](int32_t /*source*/, int32_t ready_tokens) { return !kAcross || ready_tokens == length(); });
    if (mode != Mode::kLowLatency) return mode;
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); item = split.item(++pass)) {
      if (item.row >= 0) finish(item.row, item.part);
    }
    return !kAcross || ctx_.fail_if_any(suspect_) ? mode : Mode::kFailed;
  }

 private:
  /// The same part of some tasks. Their rows move together, and long and short tasks even out.
  struct TaskRange {
    int32_t first;
    int32_t end;
    Part part;
  };

  FERRY_WORK uint64_t signature() const { return call_.signature | overflow_mark_; }

  /// Whether this rank's own tokens get partials too, so that the receive half reads nothing of the input.
  FERRY_WORK bool own_rows_in_ring() const { return kAcross || call_.halves.half != Halves::kWhole; }

  FERRY_WORK bool copy_input() {
    if (!operands_.await_all_experts()) return false;
    CombineInputs<Warp>(ctx_, call_).copy_rows();
    return true;
  }

  FERRY_WORK TaskRange own_range() const {
    if (!applies() || call_.direct_offset != RowOffsets::kNotDirect) return {0, 0, {}};
    // Across nodes, a task's parts would have to share a record's index.
    const int32_t parts = kAcross ? 1 : min(max_parts(call_.row_bytes, part_bytes_), warp_.num_warps());
    const int32_t each = small_quotient(tasks_, small_quotient(warp_.num_warps(), parts)) + 1;
    const int32_t index = small_quotient(warp_.index(), parts);
    return {index * each, min(tasks_, (index + 1) * each), {warp_.index() - index * parts, parts}};
  }
  FERRY_WORK Task task_at(int32_t base, const TaskRange& range) const {
    return base + warp_.lane() < range.end ? warp_.load(route_.tasks + base + warp_.lane()) : Task{};
  }

  /// Of a packet's index: [rank of the node][token].
  FERRY_WORK int32_t length() const { return ctx_.node.net.max_node_ranks * max_tokens_; }
  FERRY_WORK bool fits(int32_t records) const {
    return records < RowMessage::kNoRecord &&
           call_.message.offset_of(length(), records) <= ctx_.node.net.staging_layout.packet_bytes;
  }

  FERRY_WORK bool send_partials(const TaskRange& range, const Task& first) {
    if constexpr (kAcross) {
      if (!open_packets()) return false;
    }
    operands_.send_row_offsets(false);
    if (call_.direct_offset != RowOffsets::kNotDirect) {
      if (call_.weights != nullptr) operands_.publish_weights();
    } else if (!sum_tasks(range, first)) {
      return false;
    }
    // For the rows that are read in place, by this rank or by others.
    return warp_.index() != 0 || operands_.await_all_experts();
  }

  FERRY_WORK bool open_packets() {
    if (!packets_.await_outboxes()) return false;
    const PeerSet relays = packets_.channels.relays();
    for (int32_t i = warp_.index(); i < relays.count; i += warp_.num_warps()) {
      static_assert(RowMessage::kNoRecord == 0xffff);
      warp_.fill(reinterpret_cast<std::byte*>(packets_.channels.head_out(relays.peers[i], 0).indices), 0xff,
                 length() * int64_t{2});
    }
    return ctx_.barrier();
  }

  /// Each lane holds a task, and the warp takes whichever the experts have finished.
  FERRY_WORK bool sum_tasks(const TaskRange& range, Task mine) {
    FERRY_ROLLED
    for (int32_t base = range.first; base < range.end; mine = task_at(base += Warp::kLanes, range)) {
      const Records records = records_for(mine, range.part);
      for (uint32_t left = warp_.ballot(records.first != nullptr), ready = 0; left != 0; left &= ~ready) {
        if (!await_any(mine, left, ready)) return false;
        // The wait may have been long enough for the others to skip this rank, and use their slots again.
        const uint32_t wanted = ctx_.skips ? ready & warp_.ballot(!ctx_.to_skip(mine.source)) : ready;
        operands_.write_partials(reducer_, wanted, mine, records, range.part);
      }
    }
    return true;
  }

  FERRY_WORK bool await_any(const Task& mine, uint32_t left, uint32_t& ready) {
    ready = left;
    return call_.signals == nullptr || ctx_.await_experts([&] {
      ready = warp_.ballot(operands_.written(mine)) & left;
      return ready != 0;
    });
  }

  /// Null if the task sends nothing, or its packet is full.
  FERRY_WORK Records records_for(const Task& task, Part part) {
    if (task.count == 0 || (task.source == me_ && !own_rows_in_ring())) return {};
    const int32_t count = operands_.partials_of(task);
    if (!kAcross || task.source < shape_.node_ranks) {
      if (part.index == 0) ctx_.count_link(task.source, count * call_.row_bytes);
      return {ctx_.slot(task.source).data + call_.ring.record_offset({task.token, 0}, 0),
              static_cast<int32_t>(call_.ring.record_bytes), 0};
    }
    const Peer relay = ctx_.cluster().relays[ctx_.cluster().remote_ranks[task.source].node];
    const int32_t first = packets_.channels.reserve(relay, 0, count);
    if (!fits(first + count)) return {};
    std::byte* records = packets_.channels.outbox(relay, 0) + call_.message.offset_of(length(), first);
    packets_.channels.head_out(relay, 0)
        .indices[(task.source - relay.node_first) * max_tokens_ + task.token] = static_cast<uint16_t>(first);
    if (call_.passes_on()) {
      ColumnSet columns{};
      FERRY_ROLLED
      for (int32_t i = 0; i < count; ++i) columns.add(operands_.column_of(task, i));
      warp_.store(at_offset<ColumnSet>(records, call_.scalars_offset), columns);
    }
    return {records, static_cast<int32_t>(call_.message.record_bytes), 1};
  }

  /// Returns the offer.
  FERRY_WORK int32_t send_packets() {
    const PeerSet relays = packets_.channels.relays();
    bool full = false;
    for_each(warp_, relays.count,
             [&](int32_t i) { full = full || !fits(packets_.channels.records_for(relays.peers[i], 0)); });
    const int32_t ready_tokens = warp_.ballot(full) != 0 ? CallHeader::kFallBack : length();
    packets_.send_packets(signature(), ready_tokens,
                          [&](int32_t records) { return call_.message.offset_of(length(), records); });
    return ready_tokens;
  }

  FERRY_WORK void finish(int32_t index, Part part) {
    const Token token = operands_.token(index, {index, 0});
    const bool by_node = kAcross && !call_.passes_on();
    const int32_t early = by_node ? topk_entries_on_earlier_nodes(index) : 0;
    reducer_.template reduce<Sum::kFinal>(
        call_.biases + (by_node ? route_.chosen_anywhere[index] : operands_.count(token)),
        [&](int32_t i) {
          if (i < call_.biases) return operands_.bias(index, i);
          i -= call_.biases;
          // This node's top-k entries are listed first, and summed in their turn.
          const int32_t local = token.chosen;
          if (by_node) return partial_of(token, i < early ? local + i : (i < early + local ? i - early : i));
          const Awaited awaited = operands_.at(token, i, [&](TopkEntry topk_entry) {
            return kAcross ? received_row(index, topk_entry) : nullptr;
          });
          if (part.index == 0) operands_.count_read(awaited);
          return awaited.operand;
        },
        call_.output + index * call_.row_bytes, part);
  }

  FERRY_WORK RemoteRank remote_rank_of(TopkEntry topk_entry) const {
    return ctx_.cluster().remote_ranks[shape_.rank_of(topk_entry.expert)];
  }

  FERRY_WORK int32_t topk_entries_on_earlier_nodes(int32_t token) {
    const int32_t local = route_.chosen[token];
    int32_t early = 0;
    for_each(warp_, route_.chosen_anywhere[token] - local, [&](int32_t i) {
      early += remote_rank_of(route_.topk_entries_of(token)[local + i]).node < ctx_.node.net.nodes_before;
    });
    return total(warp_, early);
  }

  /// In the group of its node.
  FERRY_WORK Operand partial_of(const Token& token, int32_t index) {
    if (index < token.chosen) {
      Operand operand = operands_.partial(token, index).operand;
      operand.group = ctx_.node.net.relays;
      return operand;
    }
    if (!operands_.row_offsets.leads(token.topk_entries, index)) return {};
    return {received_row(token.index, token.topk_entries[index]), 1.0F,
            remote_rank_of(token.topk_entries[index]).node};
  }

  /// What a rank of another node sent for a top-k entry, or null.
  FERRY_WORK const std::byte* received_row(int32_t token, TopkEntry topk_entry) {
    const int32_t rank = shape_.rank_of(topk_entry.expert);
    const std::byte* packet = ctx_.packet_of(rank, ctx_.slot_index());
    int32_t record = RowMessage::indices_in(packet)[me_ * max_tokens_ + token];
    if (call_.passes_on() && record != RowMessage::kNoRecord && fits(record + 1)) {
      record = operands_.record_of_column(packet, length(), record, topk_entry.column);
    }
    if (record == RowMessage::kNoRecord) return nullptr;
    if (fits(record + 1)) return packet + call_.message.offset_of(length(), record);
    suspect_ = rank;
    return nullptr;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  Operands<Warp> operands_;
  PacketChannels<Warp> packets_;
  const int32_t me_;
  const int32_t part_bytes_;
  const int32_t max_tokens_;
  const int32_t tasks_;
  const int32_t overflow_mark_;
  int32_t suspect_ = kNobody;
};

}  // namespace ferry
