// The low-latency combine. Every token has a ring slot of its own on its rank, so the send half writes all
// partials at once, and the header that follows them stands for all their flags. The receive half sums them.
#pragma once

#include "kernels/low_latency/mode.hpp"
#include "kernels/low_latency/work_split.hpp"
#include "kernels/reduce/operands.hpp"
#include "kernels/reduce/ready_signals.hpp"
#include "kernels/reduce/saved_inputs.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order, class Remote>
class LowLatencyCombiner {
  static constexpr bool kAcross = Remote::kAcross;

 public:
  FERRY_WORK LowLatencyCombiner(WarpContext<Warp>& ctx, Reducer& reducer, Remote& remote,
                                const CombineCall& call, Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        call_(call),
        route_(call.route),
        shape_(call.route.shape),
        operands_(ctx, call, own_rows_in_ring()),
        signals_(ctx, call),
        remote_(remote),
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
    const bool copies = call_.copy.rows != nullptr && (call_.copy.always || kAcross || !applies());
    if (ctx_.fast_path && copies) return false;
    bool ok = warp_.sync_block(warp_.warp_in_block() != warp_.warps_per_block() - 1 || begin_step(ctx_));
    if (ok && Order::rows_apart(call_) && call_.token_weights.given_ids != nullptr)
      CombineInputs<Warp>(ctx_, call_).match_weights();
    ok = ok && (!applies() || send_partials(range, first)) && (!copies || copy_input());
    if (ctx_.fast_path && !ok) return false;
    reducer_.flush();
    end_sending(ctx_, [&] {
      int32_t ready_tokens = applies() ? 0 : CallHeader::kFallBack;
      if constexpr (kAcross) {
        if (applies()) ready_tokens = remote_.send(signature());
      }
      send_header(ctx_, signature(), ready_tokens);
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
    const Mode mode =
        agree_on_mode(ctx_, remote_, call_.wait_ns, ok, [&](int32_t /*source*/, int32_t ready_tokens) {
          if constexpr (kAcross) return ready_tokens == remote_.length();
          return true;
        });
    if (mode != Mode::kLowLatency) return mode;
    FERRY_ROLLED
    for (int32_t pass = 0; split.has(pass); item = split.item(++pass)) {
      if (item.row >= 0) finish(item.row, item.part);
    }
    if constexpr (kAcross) return fail_if_any(ctx_, remote_.suspect) ? mode : Mode::kFailed;
    return mode;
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
    if (!signals_.await_all()) return false;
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

  FERRY_WORK bool send_partials(const TaskRange& range, const Task& first) {
    if constexpr (kAcross) {
      if (!remote_.open()) return false;
    }
    operands_.send_row_offsets(false);
    if (call_.direct_offset != RowOffsets::kNotDirect) {
      if (call_.weights != nullptr) operands_.publish_weights();
    } else if (!sum_tasks(range, first)) {
      return false;
    }
    // For the rows that are read in place, by this rank or by others.
    return warp_.index() != 0 || signals_.await_all();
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
    return call_.ready.signals == nullptr || await_experts(ctx_, [&] {
             ready = warp_.ballot(signals_.written(mine)) & left;
             return ready != 0;
           });
  }

  /// Null if the task sends nothing, or its packet is full.
  FERRY_WORK Records records_for(const Task& task, Part part) {
    if (task.count == 0 || (task.source == me_ && !own_rows_in_ring())) return {};
    if constexpr (kAcross) {
      if (task.source >= shape_.node_ranks) return remote_.add_records(operands_, task);
    }
    if (part.index == 0) count_link(ctx_, task.source, operands_.partials_of(task) * call_.row_bytes);
    return {ctx_.slot(task.source).data + call_.ring.record_offset({task.token, 0}, 0),
            static_cast<int32_t>(call_.ring.record_bytes), 0};
  }

  /// Sums a part of one of this rank's tokens into the output.
  FERRY_WORK void finish(int32_t index, Part part) {
    const Token token = operands_.token(index, {index, 0});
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
    reducer_.template reduce<Sum::kFinal>(
        biases + count,
        [&](int32_t i) {
          if (i < biases) return operands_.bias(index, i);
          if constexpr (kAcross) {
            if (!Order::forwarded(call_))
              return remote_.operand_by_node(operands_, token, i - biases, earlier);
          }
          const Awaited awaited = operands_.at(token, i - biases, remote_row);
          if (part.index == 0) operands_.count_read(awaited);
          return awaited.operand;
        },
        call_.output + index * call_.row_bytes, part);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
  const RouteView& route_;
  const Shape& shape_;
  Operands<Warp, Order> operands_;
  ReadySignals<Warp> signals_;
  Remote& remote_;
  const int32_t me_;
  const int32_t part_bytes_;
  const int32_t max_tokens_;
  const int32_t tasks_;
  const int32_t overflow_mark_;
};

}  // namespace ferry
