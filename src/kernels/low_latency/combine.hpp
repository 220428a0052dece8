// The low-latency combine. Every token has memory of its own for its partials, so the send half writes them
// all at once, and the receive half sums them. They travel in one of three ways:
// - If no rank has more than a few tokens, they are pushed as tagged data, and summed as they arrive.
// - Otherwise they are pushed into the ring, and the header follows them after a fence.
// - But in a whole call, rows that lie in their rank's window stay there, and the token's rank reads them.
//
// A quantised call always takes the second. For the first, a `Reducer` has two collective methods beside
// those in high_throughput/combine.hpp:
//   write_tagged(warp, count, operand_of, pieces, part, tag)
//       sums a partial; all lanes call `operand_of(i)`
//   sum_tagged(warp, count, operand_of, output, part, tag, wait)
//       like `reduce`, where an operand that is `in_ring` is tagged. While operand `i` is missing it calls
//       `wait(i)`, and returns false if that does.
#pragma once

#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/work_split.hpp"
#include "kernels/reduce/operands.hpp"
#include "kernels/reduce/ready_signals.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order, class Remote>
class LowLatencyCombiner {
  static constexpr bool kAcross = Remote::kAcross;
  static constexpr bool kHasTagged = !kAcross && Reducer::kQuantizes != Quantizes::kAlways;

 public:
  /// `totals` are the route's.
  FERRY_WORK LowLatencyCombiner(WarpContext<Warp>& ctx, Reducer& reducer, Remote& remote,
                                const CombineCall& call, Tuning tuning, const RouteTotals& totals)
      : ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        remote_(remote),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        totals_(totals),
        tagged_(kHasTagged && totals.max_tokens <= call.tagged.tokens),
        operands_(ctx, call, own_rows_in_ring(), tagged_, !kAcross),
        signals_(ctx, call),
        me_(ctx.node.rank),
        part_bytes_(tagged_ ? min(tuning.part_bytes, TaggedPiece::kRowBytes) : tuning.part_bytes) {}

  /// Whether the call is low-latency, which all ranks know from the route.
  FERRY_WORK bool applies() const { return totals_.max_tokens <= call_.low_latency_tokens; }

  /// Returns false if this warp knows that the call has failed.
  FERRY_WORK bool send() {
    const bool copies = call_.copy.rows != nullptr && (call_.copy.always || kAcross || !applies());
    const bool header_first = sends_header_first(copies);
    bool ok = send_partials(header_first);
    if (ok && matches_weights()) CombineInputs<Warp>(ctx_, call_).match_weights();
    ok = ok && (!copies || copy_input());
    if (header_first) {
      warp_.wake_peers();
      end_sending_after_header(ctx_);
      return ok;
    }
    reducer_.flush();
    end_sending(ctx_, [&] {
      int32_t ready_tokens = applies() ? header_bits() : CallHeader::kFallBack;
      if constexpr (kAcross) {
        if (applies()) ready_tokens = remote_.send(signature());
      }
      send_ready_header(ctx_, signature(), ready_tokens);
    });
    return ok;
  }

  /// For all warps, whether or not they are `ok` so far.
  FERRY_WORK Mode receive(bool ok) {
    // The last warps come first, since they are the least likely to have had partials to send.
    const WorkSplit split(route_.tokens, max_parts(call_.row_bytes, part_bytes_),
                          warp_.num_warps() - 1 - warp_.index(), warp_.num_warps());
    WorkItem item = split.item(0);
    const Mode mode =
        agree_on_mode(ctx_, remote_, call_.wait_ns, ok,
                      [&]([[maybe_unused]] int32_t source, [[maybe_unused]] int32_t ready_tokens) {
                        if constexpr (kAcross) return remote_.accepts(source, ready_tokens);
                        return true;
                      });
    if (mode != Mode::kLowLatency) return mode;
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); item = split.item(++pass)) {
      if (item.row >= 0 && !finish(item.row, item.part)) return Mode::kFailed;
    }
    if constexpr (kAcross) ok = fail_if_any(ctx_, remote_.suspect);
    return ok ? Mode::kLowLatency : Mode::kFailed;
  }

  /// Whether peers read this rank's rows in place.
  FERRY_WORK bool direct() const { return !tagged_ && call_.direct_offset != RowOffsets::kNotDirect; }

 private:
  /// The same part of some tasks. Their rows move together, and long and short tasks even out.
  struct TaskRange {
    int32_t first;
    int32_t end;
    Part part;
  };

  FERRY_WORK uint64_t signature() const { return signature_of(ctx_, call_); }
  FERRY_WORK int32_t header_bits() const {
    return (direct() ? CallHeader::kInPlace : 0) | (call_.halves.receives() ? 0 : CallHeader::kSplit) |
           (totals_.dropped != 0 || call_.weights_are_unusual() ? CallHeader::kUnusual : 0);
  }
  FERRY_WORK bool matches_weights() const {
    return Order::rows_apart(call_) && call_.token_weights.given_ids != nullptr;
  }

  /// Whether this rank's own tokens get partials too, so that the receive half reads nothing of the input.
  FERRY_WORK bool own_rows_in_ring() const {
    return kAcross || tagged_ || call_.halves.half != Halves::kWhole;
  }

  /// Whether the first warp sends the header at once, because it stands for nothing that another warp writes.
  /// A rank that may be skipped, or that waits for its experts, sends it last, so that it promises all the
  /// rest.
  FERRY_WORK bool sends_header_first(bool copies) const {
    if (kAcross || !applies() || copies || ctx_.skips || call_.ready.signals != nullptr) return false;
    // If rows were dropped, their receivers must have the row offsets.
    return totals_.dropped == 0 && (tagged_ || call_.has_direct_rows());
  }

  FERRY_WORK bool begin() {
    return warp_.sync_block(warp_.warp_in_block() != warp_.warps_per_block() - 1 || begin_step(ctx_));
  }

  FERRY_WORK bool copy_input() {
    if (!signals_.await_all()) return false;
    CombineInputs<Warp>(ctx_, call_).copy_rows();
    return true;
  }

  FERRY_WORK bool send_partials(bool header_first) {
    if constexpr (kHasTagged) {
      if (tagged_) return send_tagged(header_first);
    }
    return send_untagged(header_first);
  }

  FERRY_WORK bool send_tagged(bool header_first) {
    // The first warp comes last, since it has the header to send.
    const WorkSplit split(totals_.tasks, max_parts(call_.row_bytes, part_bytes_),
                          (warp_.index() == 0 ? warp_.num_warps() : warp_.index()) - 1, warp_.num_warps());
    const auto task_of = [&](WorkItem item) {
      return item.row >= 0 ? warp_.load(route_.tasks + item.row) : Task{};
    };
    WorkItem item = split.item(0);
    Task task = task_of(item);
    if (!begin()) return false;
    if (!header_first) operands_.send_row_offsets(false);
    if (header_first && warp_.index() == 0) send_tagged_header(ctx_, signature(), 0);
    delay_stores(warp_);
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); task = task_of(item = split.item(++pass))) {
      if (task.count == 0) continue;
      if (!await_written(task)) return false;
      if (ctx_.skips && warp_.ballot(ctx_.to_skip(task.source)) != 0) continue;
      push_tagged(task, item.part);
    }
    return true;
  }

  /// All lanes have the same task.
  FERRY_WORK void push_tagged(const Task& task, Part part) {
    const bool apart = Order::rows_apart(call_);
    FERRY_ROLLED
    for (int32_t partial = 0; partial < operands_.partials_of(task); ++partial) {
      const int32_t peer_index = apart ? route_.target(task, partial).column : task.peer_index;
      reducer_.write_tagged(
          warp_, apart ? 1 : task.count,
          [&](int32_t i) { return operands_.own(route_.target(task, partial + i).row); },
          ctx_.slot(task.source).tagged + call_.tagged.offset_of(task.token, peer_index), part,
          tag_of(ctx_.epoch));
      if (part.index == 0 && warp_.lane() == 0) count_link(ctx_, task.source, call_.tagged.partial_bytes);
    }
  }

  FERRY_WORK bool send_untagged(bool header_first) {
    const TaskRange range = own_range();
    const Task first = task_at(range.first, range);
    if (!begin()) return false;
    if (!applies()) return true;
    if (header_first) {
      if (warp_.block_index() != 0) return true;
      DirectRowsSender<Warp> sender(ctx_, call_);
      sender.start();
      sender.send(signature(), header_bits());
      return true;
    }
    if constexpr (kAcross) {
      if (!remote_.open()) return false;
      if (remote_.declines()) return true;
    }
    operands_.send_row_offsets(false);
    if (direct()) {
      if (call_.weights != nullptr) publish_weights(ctx_, call_);
    } else if (!sum_tasks(range, first)) {
      return false;
    }
    // For the rows that are read in place, by this rank or by others.
    return warp_.index() != 0 || signals_.await_all();
  }

  FERRY_WORK TaskRange own_range() const {
    if (!applies() || direct()) return {0, 0, {}};
    // Across nodes, a task's parts would have to share a record's index. With signals, each would poll them.
    const int32_t parts = kAcross || call_.ready.signals != nullptr
                              ? 1
                              : min(max_parts(call_.row_bytes, part_bytes_), warp_.num_warps());
    const int32_t each = small_quotient(totals_.tasks, small_quotient(warp_.num_warps(), parts)) + 1;
    const int32_t index = small_quotient(warp_.index(), parts);
    return {index * each, min(totals_.tasks, (index + 1) * each), {warp_.index() - index * parts, parts}};
  }
  FERRY_WORK Task task_at(int32_t base, const TaskRange& range) const {
    return base + warp_.lane() < range.end ? warp_.load(route_.tasks + base + warp_.lane()) : Task{};
  }

  /// Sends each row, or each sum of rows, as soon as the experts have signalled it.
  FERRY_WORK bool sum_as_written(const TaskRange& range) {
    const auto send = [&](bool ready, const Task& task, int32_t index, const Task& partial) {
      // The wait may have been long enough for the others to skip this rank, and use their slots again.
      ready = ready && !ctx_.to_skip(task.source);
      // In a packet, the partials of a task follow each other.
      const bool packed = kAcross && task.source >= shape_.node_ranks;
      Records records = ready ? records_for(packed ? task : partial, range.part) : Records{};
      if (packed && records.first != nullptr) records.first += index * int64_t{records.stride};
      operands_.write_partials(reducer_, warp_.ballot(records.first != nullptr), partial, records,
                               range.part);
    };
    return signals_.send_as_written(range.first, range.end, Order::rows_apart(call_), send);
  }

  /// Each lane holds a task.
  FERRY_WORK bool sum_tasks(const TaskRange& range, Task mine) {
    if (call_.ready.signals != nullptr) return sum_as_written(range);
    FERRY_ROLLED
    for (int32_t base = range.first; base < range.end; mine = task_at(base += Warp::kLanes, range)) {
      const Records records = records_for(mine, range.part);
      const uint32_t lanes = warp_.ballot(records.first != nullptr && !ctx_.to_skip(mine.source));
      operands_.write_partials(reducer_, lanes, mine, records, range.part);
    }
    return true;
  }

  /// All lanes have the same task.
  FERRY_WORK bool await_written(const Task& task) {
    return call_.ready.signals == nullptr ||
           await_experts(ctx_, [&] { return warp_.ballot(!signals_.written(task)) == 0; });
  }

  /// Null if the task sends nothing, or its packet is full.
  FERRY_WORK Records records_for(const Task& task, Part part) {
    if (task.count == 0 || (task.source == me_ && !own_rows_in_ring())) return {};
    if constexpr (kAcross) {
      if (task.source >= shape_.node_ranks) return remote_.add_records(operands_, task);
    }
    if (part.index == 0) {
      count_link(ctx_, task.source, operands_.partials_of(task) * sum_bytes<Reducer>(call_));
    }
    return {ctx_.slot(task.source).data + call_.ring.record_offset({task.token, 0}, 0),
            static_cast<int32_t>(call_.ring.record_bytes), 0};
  }

  /// Waits until `missing(i)` is `kNobody` for each `i < count`.
  template <class Missing>
  FERRY_WORK bool await_all(int32_t count, Missing missing) {
    for (Deadline deadline;;) {
      int32_t writer = kNobody;
      for_each(warp_, count, [&](int32_t i) { writer = max(writer, missing(i)); });
      if (warp_.ballot(writer != kNobody) == 0) return true;
      if (!idle_for(ctx_, deadline, writer)) return false;
    }
  }

  FERRY_WORK bool await_direct_rows(const Token& token) {
    const bool ok = await_all(token.chosen, [&](int32_t i) {
      const int32_t expert = token.topk_entries[i].expert;
      const int32_t rank = shape_.rank_of(expert);
      return operands_.row_offsets.has_direct_rows(rank) && !ctx_.skipped(rank) &&
                     !is_of(load_direct_rows(ctx_, shape_, expert).sequence, ctx_.epoch)
                 ? rank
                 : kNobody;
    });
    // Other lanes will load them again.
    warp_.sync();
    return ok;
  }

  /// A tagged partial is awaited even if it is left out of the sum: see `After`.
  FERRY_WORK bool await_left_out(const Token& token, Part part) {
    if (!Order::rows_apart(call_) || call_.token_weights.values == nullptr || part.index != 0) return true;
    const auto vectors = static_cast<int32_t>(call_.row_bytes / 16);
    FERRY_ROLLED
    for (int32_t i = 0; i < token.chosen; ++i) {
      const TopkEntry entry = token.topk_entries[i];
      const bool left_out =
          bits_of(operands_.token_weight(token.index, entry.column)) == CombineCall::TokenWeights::kLeftOut;
      if (warp_.ballot(left_out && operands_.row_offsets.kept(entry)) == 0) continue;
      const Awaited partial = operands_.in_ring(token, i, entry.column);
      const auto missing = [&](int32_t vector) {
        const TaggedVector place(vector * 16);
        const uint32_t head = warp_.load_atomic(place.head(partial.operand.row)).tag;
        const uint32_t tail = warp_.load_atomic(place.tail(partial.operand.row)).tag;
        return head != tag_of(ctx_.epoch) || tail != tag_of(ctx_.epoch) ? partial.rank : kNobody;
      };
      if (!await_all(vectors, missing)) return false;
    }
    return true;
  }

  /// Sums a part of one of this rank's tokens into the output.
  FERRY_WORK bool finish(int32_t index, Part part) {
    const Token token = operands_.token(index, {index, 0});
    if (!kAcross && !(tagged_ ? await_left_out(token, part) : await_direct_rows(token))) return false;
    FERRY_ROLLED
    for (int32_t term = 0; term < call_.rows_per_token(); ++term) {
      if (!sum(token, term, part)) return false;
    }
    return true;
  }

  FERRY_WORK bool sum(const Token& token, int32_t term, Part part) {
    const int32_t index = token.index;
    const int32_t biases = call_.biases.count;
    int32_t count = operands_.count(token);
    [[maybe_unused]] int32_t earlier = 0;
    if constexpr (kAcross) {
      if (!Order::forwarded(call_)) {
        count = route_.chosen_anywhere[index];
        earlier = remote_.entries_on_earlier_nodes(token);
      }
    }
    const auto remote_row = [&](TopkEntry entry) -> const std::byte* {
      if constexpr (kAcross) return remote_.received_row(index, entry);
      return nullptr;
    };
    int32_t writer = kNobody;  // Of the last operand that this lane looked up.
    const auto operand_of = [&](int32_t i) {
      if (i < biases) return operands_.bias(index, i);
      if constexpr (kAcross) {
        if (!Order::forwarded(call_)) return remote_.operand_by_node(operands_, token, i - biases, earlier);
      }
      const Awaited awaited = operands_.at(token, i - biases, remote_row);
      if (!call_.is_in_term(awaited.operand.group, term)) return Operand{};
      if (part.index == 0) operands_.template count_read<Reducer>(awaited);
      writer = awaited.rank;
      return awaited.operand;
    };
    std::byte* output = call_.output_row(index, term);
    if constexpr (kHasTagged) {
      if (tagged_) {
        Deadline deadline;
        return reducer_.sum_tagged(
            warp_, biases + count, operand_of, output, part, tag_of(ctx_.epoch), [&](int32_t i) {
              return idle_for(ctx_, deadline, i % Warp::kLanes == warp_.lane() ? writer : kNobody);
            });
      }
    }
    reducer_.template reduce<kAcross ? Sum::kFinalByNode : Sum::kFinal>(biases + count, operand_of, output,
                                                                        part);
    return true;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  Remote& remote_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  const RouteTotals& totals_;
  const bool tagged_;
  Operands<Warp, Order> operands_;
  ReadySignals<Warp> signals_;
  const int32_t me_;
  const int32_t part_bytes_;
};

}  // namespace ferry
