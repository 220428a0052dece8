// A high-throughput combine through the rings, within one node, in one pass over the route's tasks. sums.hpp
// has the words.
//
// A task for another rank's token writes its partial into the ring of the token's rank. The task for this
// rank's token t finishes token t - lead, and the last `lead` tokens are finished after all tasks. As in
// dispatch, each wait is for a task at an earlier token, so the earliest unfinished task can always run.
#pragma once

#include "kernels/high_throughput/sums.hpp"

namespace ferry {

template <class Warp, class Reducer, class Order>
class Combiner {
 public:
  FERRY_WORK Combiner(WarpContext<Warp>& ctx, Reducer& reducer, const CombineCall& call, Tuning tuning)
      : sums_(ctx, reducer, call),
        ctx_(ctx),
        warp_(ctx.warp),
        reducer_(reducer),
        route_(call.route),
        ring_(call.ring),
        me_(ctx.node.rank),
        direct_(sums_.direct()),
        batch_(direct_ ? 1 : tuning.batch),
        lead_(direct_ ? route_.tokens : min(min(tuning.lead, ring_.depth - 1), route_.tokens)) {}

  FERRY_WORK void run() {
    if (!sums_.start()) return;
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
      if (!run_batch(task, count)) return;
    }
  }

 private:
  /// Each lane holds a task, and later its signal, so that one fence serves a run of short tasks. The
  /// signals go out before any wait, since the wait may depend on them.
  FERRY_WORK bool run_batch(const Task& mine, int32_t count) {
    const Ring::Position ring_pos = ring_.position_of(max(mine.token, 0));
    const uint64_t* credit = nullptr;
    if (mine.source != me_ && ring_pos.phase > 0) {
      credit = ctx_.slot(mine.source).flags + ring_.owner_flag(ring_pos);
    }
    const uint64_t freed = sequence(ctx_.epoch, ring_pos.phase - 1);
    const bool due = warp_.lane() < count && mine.token >= 0;
    const uint32_t partials = warp_.ballot(due && mine.source != me_);

    for (uint32_t left = warp_.ballot(due); left != 0;) {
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
      if ((partials >> lane & 1) != 0) {
        if (!await_flags(ctx_, warp_.lane() == lane ? credit : nullptr, freed, mine.source)) return false;
        continue;
      }
      if (!finish(warp_.shuffle(mine.token, lane), lane)) return false;
      left &= left - 1;
    }
    flush();
    return true;
  }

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
    sums_.write_partials(lanes, mine, sums_.in_ring(source, ring_pos), source);
    // The partial's flag, and its credit.
    count_link(ctx_, source, ring_pos.phase > 0 ? 16 : 8);
    defer(lanes, ctx_.slot(source).flags + ring_.peer_flag(ring_pos, mine.peer_index), ring_pos);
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

  FERRY_WORK bool finish(int32_t token, int32_t lane) {
    if (!sums_.operands.row_offsets.receive()) return false;
    if (!know_ring_used_) find_ring_used();
    const Ring::Position ring_pos = ring_.position_of(token);
    bool in_ring = false;
    const auto await_operand = [&](const Awaited& awaited) {
      in_ring = awaited.operand.in_ring;
      return await(awaited.flag, sequence(ctx_.epoch, ring_pos.phase), awaited.rank);
    };
    if (!sums_.finish(token, true, NoRemoteRows{}, await_operand)) return false;

    if (!ring_used_ || token + ring_.depth >= route_.tokens) return true;
    // A token with no partial may finish before its ring slot's last user, and must not free it early.
    uint64_t* freed = ctx_.slot(me_).flags + ring_.owner_flag(ring_pos);
    if (ring_pos.phase > 0 && warp_.ballot(in_ring) == 0 &&
        !await(freed, sequence(ctx_.epoch, ring_pos.phase - 1), me_)) {
      return false;
    }
    defer(1U << lane, freed, ring_pos);
    return true;
  }

  FERRY_WORK void find_ring_used() {
    ring_used_ = ctx_.any_rank([&](int32_t rank) {
      return rank != me_ && sums_.operands.row_offsets.of(rank).direct_offset == RowOffsets::kNotDirect;
    });
    know_ring_used_ = true;
  }

  Sums<Warp, Reducer, Order, false> sums_;
  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Reducer& reducer_;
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
