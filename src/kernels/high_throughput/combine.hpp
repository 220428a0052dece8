// A high-throughput combine within one node, in one pass over the route's tasks. An expert's rank sums its
// rows for a token into a partial, and the token's rank finishes the token: it sums the partials.
//
// A task for another rank's token writes its partial into the ring of the token's rank. The task for this
// rank's token t finishes token t - lead, and the last `lead` tokens are finished after all tasks. As in
// dispatch, each wait is for a task at an earlier token, so the earliest unfinished task can always run.
//
// A rank whose rows lie in its window sends no partials. The token's rank reads those rows in place, as it
// does its own, and rounds their sum as the partial would have been. Each rank decides this for itself.
//
// The backend supplies a `Reducer`, which has a constant `kQuantizes` and these collective methods:
//
//   reduce<sum>(count, operand_of, output, part)   sums a part of one row; lane i % kLanes gives operand i
//   sum_partials(operand, part)                    sums several partials at once, with one row in each lane
//   flush()                                        after it, a release covers all its reads and writes
#pragma once

#include "kernels/reduce/operands.hpp"
#include "kernels/reduce/ready_signals.hpp"
#include "kernels/reduce/scalars.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order>
class Combiner {
 public:
  FERRY_WORK Combiner(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call, Tuning tuning)
      : operands(ctx, call),
        ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        call_(call),
        route_(call.route),
        ring_(call.ring),
        me_(ctx.node.rank),
        direct_(call.direct_offset != RowOffsets::kNotDirect),
        batch_(direct_ ? 1 : tuning.batch),
        lead_(direct_ ? route_.tokens : min(min(tuning.lead, ring_.depth - 1), route_.tokens)) {}

  Operands<Warp, Order> operands;

  /// The whole call, within one node. Across nodes a `CombineRelay` calls the methods below in rounds.
  FERRY_WORK void run() {
    if (!start()) return;
    const int32_t tasks = direct_ ? 0 : route_.totals->tasks;
    const int64_t items = int64_t{tasks} + lead_;
    for (int64_t first = take_tickets(ctx_, batch_); first < items; first = take_tickets(ctx_, batch_)) {
      const auto count = static_cast<int32_t>(min<int64_t>(batch_, items - first));
      const int64_t item = first + warp_.lane();
      Task task{-1, static_cast<int16_t>(me_), 0, 0, 0, 0, 0};
      if (warp_.lane() < count && item < tasks) {
        task = warp_.load(route_.tasks + item);
        if (task.source == me_) task.token -= lead_;
        if (task.source == Task::kHole) task.token = -1;
      } else if (warp_.lane() < count) {
        task.token = static_cast<int32_t>(route_.tokens - (items - item));
      }
      if (!run_batch<true>(task, count)) return;
    }
  }

  FERRY_WORK bool start() {
    // The tasks go by token, so the first few need nearly every expert.
    if (!ReadySignals<Warp>(ctx_, call_).await_all()) return false;
    if (prepare_weights<Order>(ctx_, call_) && !grid_barrier(ctx_)) return false;
    operands.send_row_offsets(true);
    return true;
  }

  FERRY_WORK bool direct() const { return direct_; }

  /// Each lane holds a task, and later its signal, so that one fence serves a run of short tasks. The
  /// signals go out before any wait, since the wait may depend on them.
  template <bool kWithOwn>
  FERRY_WORK bool run_batch(const Task& mine, int32_t count) {
    const Ring::Position ring_pos = ring_.position_of(max(mine.token, 0));
    const uint64_t* credit = nullptr;
    if (mine.source != me_ && ring_pos.phase > 0) {
      credit = ctx_.slot(mine.source).flags + ring_.owner_flag(ring_pos);
    }
    const uint64_t freed = sequence(ctx_.epoch, ring_pos.phase - 1);
    const bool due = warp_.lane() < count && mine.token >= 0;
    const uint32_t partials = warp_.ballot(due && mine.source != me_);

    for (uint32_t left = kWithOwn ? warp_.ballot(due) : partials; left != 0;) {
      if ((left & partials) != 0) {
        const LinkTrip poll(warp_);
        const uint32_t ready =
            left & partials & ~warp_.ballot(credit != nullptr && warp_.load_flag(credit) != freed);
        poll.hold(warp_, credit != nullptr);
        warp_.acquire();
        if (ready != 0) send_partials(ready, mine, ring_pos);
        left &= ~ready;
        if (left == 0) break;
        flush();
      }
      const int lane = lowest_bit(left);
      if (!kWithOwn || (partials >> lane & 1) != 0) {
        if (!await_flags(ctx_, warp_.lane() == lane ? credit : nullptr, freed, mine.source)) return false;
        continue;
      }
      const auto no_remote_row = [](TopkEntry) -> const std::byte* { return nullptr; };
      if (!finish(warp_.shuffle(mine.token, lane), lane, true, no_remote_row)) return false;
      left &= left - 1;
    }
    flush();
    return true;
  }

  /// Finishes one token outside a batch. For `remote`, see summation.hpp. A node's sum has no biases yet,
  /// and goes to the token's last output row.
  template <class Remote>
  FERRY_WORK bool finish_alone(int32_t token, Remote remote) {
    if (!finish(token, 0, Order::forwarded(call_), remote)) return false;
    flush();
    return true;
  }

  /// For the tasks in `lanes`. A lane's `ring_slot` has a record for each peer index, and lies in the window
  /// of the rank `owner`.
  FERRY_WORK void write_partials(uint32_t lanes, const Task& mine, std::byte* ring_slot, int32_t owner) {
    operands.write_partials(reducer_, lanes, mine, {ring_slot, static_cast<int32_t>(ring_.record_bytes), 0},
                            {});
    if ((lanes >> warp_.lane() & 1) != 0) {
      count_link(ctx_, owner, operands.partials_of(mine) * sum_bytes<Reducer>(call_) + 8);
    }
    for (; call_.scalars.present && lanes != 0; lanes &= lanes - 1) {
      const Task task = warp_.shuffle(mine, lowest_bit(lanes));
      std::byte* record = warp_.shuffle(ring_slot, lowest_bit(lanes)) + task.peer_index * ring_.record_bytes;
      ScalarCopier(ctx_, operands).send(task, record, warp_.shuffle(owner, lowest_bit(lanes)));
    }
  }

 private:
  FERRY_WORK void defer(uint32_t lanes, uint64_t* flag, Ring::Position ring_pos) {
    if ((lanes >> warp_.lane() & 1) == 0) return;
    flag_ = flag;
    phase_ = ring_pos.phase;
  }

  FERRY_WORK void flush() {
    if (warp_.ballot(flag_ != nullptr) == 0) return;
    reducer_.flush();
    warp_.release();
    delay_stores(warp_);
    if (flag_ != nullptr) warp_.signal(flag_, sequence(ctx_.epoch, phase_));
    flag_ = nullptr;
  }

  FERRY_WORK void send_partials(uint32_t lanes, const Task& mine, Ring::Position ring_pos) {
    const bool sends = (lanes >> warp_.lane() & 1) != 0;
    const int32_t source = sends ? mine.source : me_;
    const Slot slot = ctx_.slot(source);
    write_partials(lanes, mine, slot.data + ring_.record_offset(ring_pos, 0), source);
    if (ring_pos.phase > 0) count_link(ctx_, source, 8);
    defer(lanes, slot.flags + ring_.peer_flag(ring_pos, mine.peer_index), ring_pos);
  }

  /// If no lane has a flag, it skips the acquire, which would empty the SM's cache.
  FERRY_WORK bool await(const uint64_t* flag, uint64_t value, int32_t peer) {
    if (warp_.ballot(flag != nullptr) == 0) return true;
    if (warp_.ballot(flag != nullptr && warp_.load_flag(flag) != value) == 0) {
      warp_.acquire();
      return true;
    }
    flush();
    return await_flags(ctx_, flag, value, peer);
  }

  FERRY_WORK bool await_operand(const Awaited& awaited, Ring::Position ring_pos) {
    operands.template count_read<Reducer>(awaited);
    return await(awaited.flag, sequence(ctx_.epoch, ring_pos.phase), awaited.rank);
  }

  template <class Remote>
  FERRY_WORK bool finish(int32_t token, int32_t lane, bool is_total, Remote remote) {
    if (!operands.row_offsets.receive()) return false;
    if (!know_ring_used_) find_ring_used();
    const Ring::Position ring_pos = ring_.position_of(token);
    const Token entries = operands.token(token, ring_pos);
    const int32_t biases = is_total ? call_.biases.count : 0;
    const int32_t count = biases + operands.count(entries);
    const auto operand_at = [&](int32_t i) { return operands.after_biases(biases, entries, i, remote); };

    // From the back, so that each lane is left with its first operand.
    Awaited first;
    FERRY_ROLLED
    for (int32_t base = max(count - 1, 0) / Warp::kLanes * Warp::kLanes; base >= 0; base -= Warp::kLanes) {
      first = operand_at(base + warp_.lane());
      if (!await_operand(first, ring_pos)) return false;
    }
    FERRY_ROLLED
    for (int32_t term = is_total ? 0 : call_.rows_per_token() - 1; term < call_.rows_per_token(); ++term) {
      const auto operand_of = [&](int32_t i) {
        const Operand operand = i < Warp::kLanes ? first.operand : operand_at(i).operand;
        return !is_total || call_.is_in_term(operand.group, term) ? operand : Operand{};
      };
      reducer_.template reduce<Sum::kFinal>(count, operand_of, call_.output_row(token, term), {});
    }
    if (call_.scalars.present) ScalarCopier(ctx_, operands).receive(entries);

    if (!ring_used_ || token + ring_.depth >= route_.tokens) return true;
    // A token with no partial may finish before its ring slot's last user, and must not free it early.
    uint64_t* freed = ctx_.slot(me_).flags + ring_.owner_flag(ring_pos);
    if (ring_pos.phase > 0 && warp_.ballot(first.operand.in_ring) == 0 &&
        !await(freed, sequence(ctx_.epoch, ring_pos.phase - 1), me_)) {
      return false;
    }
    defer(1U << lane, freed, ring_pos);
    return true;
  }

  FERRY_WORK void find_ring_used() {
    ring_used_ = ctx_.any_rank([&](int32_t rank) {
      return rank != me_ && operands.row_offsets.of(rank).direct_offset == RowOffsets::kNotDirect;
    });
    know_ring_used_ = true;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
  const CombineCall& call_;
  const RouteView& route_;
  const Ring& ring_;
  const int32_t me_;
  const bool direct_;
  const int32_t batch_;
  const int32_t lead_;
  bool know_ring_used_ = false;
  bool ring_used_ = false;
  uint64_t* flag_ = nullptr;  ///< This lane's deferred signal.
  int32_t phase_ = 0;
};

}  // namespace ferry
