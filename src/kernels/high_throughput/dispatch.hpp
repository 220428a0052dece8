// A high-throughput dispatch within one node, after planning, in one pass over the route's tasks. The token's
// rank publishes a token: it copies it into its own ring. Each rank that has an expert for it gathers it: it
// reads it from there once, and writes all its output rows.
//
// A task for another rank's token t gathers it. The task for this rank's token t publishes token t + lead,
// and writes that token's rows on this rank from the same read. The first `lead` tokens are published before
// all tasks. So gathering waits for a task `lead` tokens back, and publishing for tasks `depth - lead` tokens
// back. Warps take the tasks in order, so the earliest unfinished task on any rank can always run.
//
// The backend supplies a `Scatter`, whose methods are collective:
//
//   scatter_rows(row_copy)   copies one row for each lane, and returns once it has read them
//   flush(wrote)             after it, a release covers its reads, and with `wrote` its writes too
//   drain()                  completes all its writes, at the end of a step or a round
//
// Low-latency mode uses `scatter_part(record, token, part, destination)` and `prefetch(record, token, part)`.
#pragma once

#include "kernels/plan/output_layout.hpp"
#include "kernels/plan/row_offsets.hpp"

namespace ferry {

template <class Warp, class Scatter>
class Dispatcher {
 public:
  FERRY_WORK Dispatcher(WarpContext<Warp>& ctx, Scatter& scatter, const DispatchCall& call, Tuning tuning)
      : ctx_(ctx),
        warp_(ctx.warp),
        scatter_(scatter),
        call_(call),
        route_(call.plan.route),
        ring_(call.ring),
        row_offsets_(ctx, call.plan.route),
        me_(ctx.node.rank),
        batch_(tuning.batch),
        lead_(min(min(tuning.lead, ring_.depth - 1), route_.tokens)) {}

  FERRY_WORK void run() {
    if (!start()) return;
    const int64_t items = int64_t{lead_} + route_.totals->tasks;
    for (int64_t first = take_tickets(ctx_, batch_); first < items; first = take_tickets(ctx_, batch_)) {
      const int64_t item = first + warp_.lane();
      if (!move(warp_.lane() < batch_ && item < items ? row_copy_of(task_at(item)) : RowCopy{})) return;
    }
    flush();
    pad_rows(ctx_, call_, route_.extents, route_.totals->used_rows);
  }

 private:
  FERRY_WORK bool start() {
    row_offsets_.send({0, RowOffsets::kNotDirect, 0, 0, {}, false}, ring_.depth);
    // Until its header has arrived, a peer may be pushing a packet into the ring's memory.
    return !ctx_.node.push || wait_for_headers(ctx_);
  }

  /// The first `lead` items are tasks for the tokens -lead to -1, which publish this rank's first tokens.
  FERRY_WORK Task task_at(int64_t item) const {
    if (item >= lead_) return warp_.load(route_.tasks + item - lead_);
    return {static_cast<int32_t>(item - lead_), static_cast<int16_t>(me_), 0, 0, 0, 0, 0};
  }

  FERRY_WORK RowCopy row_copy_of(const Task& task) const {
    if (task.source == Task::kHole) return {};
    if (task.source != me_) return {true, task, record(task), nullptr};
    if (task.token + lead_ >= route_.tokens) return {};
    const Task own = warp_.load(route_.own + task.token + lead_);
    return {true, own, nullptr, own.shared ? record(own) : nullptr};
  }

  /// Copies the rows of whichever lanes are ready, until all are copied: one may be waiting for another.
  FERRY_WORK bool move(RowCopy row_copy) {
    const Task& task = row_copy.task;
    const bool own = task.source == me_;
    const Ring::Position ring_pos = ring_.position_of(task.token);
    bool pending = row_copy.active;
    if (warp_.ballot(pending && !own) != 0 && !wait_for_headers(ctx_)) return false;
    if (warp_.ballot(pending && own && ring_pos.phase > 0) != 0 && !row_offsets_.receive()) {
      return false;
    }

    uint64_t* flags = ctx_.slot(pending ? task.source : me_).flags;  // An excluded rank has no window.
    uint64_t* flag = flags + (own ? ring_.owner_flag(ring_pos) : ring_.peer_flag(ring_pos, task.peer_index));
    const uint64_t value = sequence(ctx_.epoch, ring_pos.phase);
    // A ring slot has to be handed back only if a later token takes it.
    const bool signals = pending && (row_copy.record_out != nullptr ||
                                     task.token + ring_.depth < route_.source_tokens[task.source]);

    for (Deadline deadline; warp_.ballot(pending) != 0;) {
      int32_t blocker = kNobody;
      const LinkTrip poll(warp_);
      if (pending && own) {
        blocker = holder_of_ring_slot(task.token, ring_pos);
      } else if (pending && warp_.load_flag(flags + ring_.owner_flag(ring_pos)) != value) {
        blocker = task.source;
      }
      poll.hold(warp_, pending && !own);
      row_copy.active = pending && blocker == kNobody;
      if (warp_.ballot(row_copy.active) == 0) {
        flush();
        if (!idle_for(ctx_, deadline, blocker)) return false;
        continue;
      }
      warp_.acquire();
      scatter_.scatter_rows(row_copy);
      if (warp_.ballot(row_copy.active && signals) != 0) {
        const bool published = warp_.ballot(row_copy.active && signals && own) != 0;
        defer(row_copy.active && signals ? flag : nullptr, ring_pos.phase);
        // A ring slot is needed only a phase later, so handing it back can wait for the next fence.
        if (published || deferred_ + batch_ > Warp::kLanes) flush(published);
      }
      if (row_copy.active) {
        count_link(ctx_, task.source, call_.fields[0].bytes + call_.fields[1].bytes + (signals ? 16 : 8));
      }
      pending = pending && !row_copy.active;
      deadline = {};
    }
    return true;
  }

  /// Must precede any wait, which may depend on the signals that `move` has held back.
  FERRY_WORK void flush(bool published = false) {
    if (deferred_ == 0) return;
    scatter_.flush(published);
    warp_.release();
    delay_stores(warp_);
    if (flag_ != nullptr) warp_.signal(flag_, sequence(ctx_.epoch, phase_));
    flag_ = nullptr;
    deferred_ = 0;
  }

  /// Hands the flags of the batch's lanes to the next free lanes.
  FERRY_WORK void defer(uint64_t* flag, int32_t phase) {
    const int32_t from = max(warp_.lane() - deferred_, 0);
    flag = warp_.shuffle(flag, from);
    phase = warp_.shuffle(phase, from);
    if (warp_.lane() >= deferred_) {
      flag_ = flag;
      phase_ = phase;
    }
    deferred_ += batch_;
  }

  FERRY_WORK std::byte* record(const Task& task) const {
    return ctx_.slot(task.source).data + ring_.record_offset(ring_.position_of(task.token), 0);
  }

  /// A rank that is not yet done with the token that had this ring slot in the phase before, or `kNobody`.
  FERRY_WORK int32_t holder_of_ring_slot(int32_t token, Ring::Position ring_pos) {
    if (ring_pos.phase == 0) return kNobody;
    const uint64_t* flags = ctx_.slot(me_).flags;
    const uint64_t previous = sequence(ctx_.epoch, ring_pos.phase - 1);
    const TopkEntry* topk_entries = route_.topk_entries_of(token - ring_.depth);
    const int32_t chosen = route_.chosen[token - ring_.depth];
    // All flags first, so that their loads overlap.
    const bool in_ring = warp_.load_flag(flags + ring_.owner_flag(ring_pos)) == previous;
    uint64_t missing[2] = {};
    static_assert(kMaxNodeRanks == 128);
    FERRY_UNROLL
    for (int32_t peer_index = 0; peer_index < ring_.num_peers; ++peer_index) {
      const uint64_t bit =
          uint64_t{warp_.load_flag(flags + ring_.peer_flag(ring_pos, peer_index)) != previous}
          << (peer_index & 63);
      peer_index < 64 ? missing[0] |= bit : missing[1] |= bit;
    }
    if (!in_ring) return me_;
    FERRY_ROLLED
    for (int32_t i = 0; i < chosen; ++i) {
      const int32_t rank = route_.shape.rank_of(topk_entries[i].expert);
      const int32_t peer_index = route_.shape.peer_index(rank, i);
      if (((peer_index < 64 ? missing[0] : missing[1]) >> (peer_index & 63) & 1) != 0 && rank != me_ &&
          row_offsets_.first_on_rank(topk_entries, i) && row_offsets_.takes(topk_entries, i, chosen)) {
        return rank;
      }
    }
    return kNobody;
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  Scatter& scatter_;
  const DispatchCall& call_;
  const RouteView& route_;
  const Ring& ring_;
  PeerRowOffsets<Warp> row_offsets_;
  const int32_t me_;
  const int32_t batch_;
  const int32_t lead_;
  int32_t deferred_ = 0;  ///< Lanes that may hold a signal.
  uint64_t* flag_ = nullptr;
  int32_t phase_ = 0;
};

}  // namespace ferry
