// The rounds of a high-throughput call with a local pass, within one node. In each round every rank fills its
// send buffer, and then reads what is meant for it from the peers' buffers. A barrier of the node follows
// each of the two steps, and there is no other flag. So no rank polls a peer's memory, and a round has two
// system fences, however many rows it moves.
//
// Filling uses no link and waits for nothing. So the host queues it as a kernel of its own, on more SMs: the
// local pass. The host has to guess the number of rounds, and the last kernel does any that remain by itself.
// The peers cannot tell the difference, so the hosts need not agree.
//
// In a combine, the kernel that follows a pass starts beside it. It does all that needs no record, and then
// waits for the pass.
//
// A combine's passes may overlap its rounds, so that the link need not wait for them. The first pass then
// fills half of the buffer. The kernel of a round has further blocks, which fill the rest while that half is
// read, and then end. The halves go on taking turns.
//
// A pushed call has no local pass. Its ranks fill their readers' windows, and then read their own.
//
// A round covers the tokens that fit every rank's buffer. A rank may have filled in more, and keeps those for
// the next round. Its part in a dispatch or a combine is a `Copier`, whose methods are collective:
//
//   room(token, records)  the `Fill` of so many records, from this token on
//   fill(begin, end)      writes these records, with all warps
//   announce(begin, end)  tells their readers where they lie, with all warps
//   read(begin, end)      reads the records of these tokens, with all warps
//   flush()               after it, a release covers all its reads and writes
#pragma once

#include "kernels/primitives/rounds.hpp"

namespace ferry {

/// The index of the first task at or after a token. Each step of the search has a probe in every lane.
template <class Warp>
FERRY_WORK int32_t first_task_at(Warp& warp, const RouteView& route, int32_t token) {
  int32_t low = token < route.totals->max_tokens ? 0 : route.totals->tasks;
  int32_t high = token > 0 ? route.totals->tasks : low;
  while (low < high) {
    const auto probe = [&](int32_t lane) {
      return low + static_cast<int32_t>(int64_t{high - low} * (lane + 1) / (Warp::kLanes + 1));
    };
    const int32_t before = count_bits(warp.ballot(route.tasks[probe(warp.lane())].token < token));
    const int32_t next_low = before > 0 ? probe(before - 1) + 1 : low;
    if (before < Warp::kLanes) high = probe(before);
    low = next_low;
  }
  return low;
}

/// Shares out the items from `begin` to `end` among all warps, a batch at a time. Calls `run(item, valid)` in
/// all lanes, each with an item of its own.
template <class Warp, class Run>
FERRY_WORK void for_each_batch(WarpContext<Warp>& ctx, int32_t begin, int32_t end, int32_t batch, Run run) {
  for (int64_t first; begin < end && (first = begin + take_tickets(ctx, batch)) < end;) {
    const int64_t item = first + ctx.warp.lane();
    run(static_cast<int32_t>(item), ctx.warp.lane() < batch && item < end);
  }
}

template <class Warp>
class BufferRounds {
 public:
  FERRY_WORK BufferRounds(WarpContext<Warp>& ctx, const RouteView& route, const SendBuffer& buffer)
      : ctx_(ctx), warp_(ctx.warp), route_(route), buffer_(buffer), round_(ctx.state.buffer_round) {
    if (round_.epoch == ctx.epoch) return;
    round_ = {ctx.epoch};
    if (SendBuffer::is_pass(buffer.step)) start_pass_clock();
  }

  /// Whether this is the call's first kernel that reaches the peers.
  FERRY_WORK bool opens_call() const { return round_.index == 0 && !only_fills(); }

  template <class Copier>
  FERRY_WORK bool run(Copier& copier) {
    using Step = SendBuffer::Step;
    const Step step = buffer_.step;
    if (round_.index == 0) {
      round_.room = copier.room(0, buffer_.records);
      if (buffer_.overlaps) round_.earlier_room = copier.room(0, buffer_.records / 2);
    }
    // Even a call without tokens has a round, in which the ranks compare their headers.
    for (bool filled = SendBuffer::follows_pass(step);
         round_.index == 0 || round_.first_token < route_.totals->max_tokens; filled = false) {
      const Fill fill =
          buffer_.overlaps && (filled || step == Step::kFirstPass) ? round_.earlier_room : round_.room;
      if (!filled || fills_ahead()) {
        if (filled) warp_.await_previous_kernel();
        copier.fill(filled ? fill.end_record : round_.end_record, (filled ? round_.room : fill).end_record);
        copier.flush();
      }
      if (only_fills()) break;

      copier.announce(round_.end_record, fill.end_record);
      if (filled) warp_.await_previous_kernel();
      if (!barrier(2 * round_.index, [&] { send_end_token(fill.end_token); })) return false;
      if (filled && !buffer_.follows_round) stop_pass_clock();
      const int32_t end_token = least_end_token();
      // Finding the room takes a chain of loads, for which the next pass should not have to wait.
      if (warp_.index() == 0) {
        const Fill room = copier.room(end_token, buffer_.records);
        const BufferRound next{ctx_.epoch, round_.index + 1, end_token, fill.end_record, room, round_.room};
        if (warp_.lane() == 0) ctx_.state.later_round = next;
      }
      copier.read(round_.first_token, end_token);
      copier.flush();
      if (!barrier(2 * round_.index + 1, [] {})) return false;
      if (step == Step::kOneRound) {
        warp_.let_next_kernel_start();
        start_pass_clock();  // The next pass may have to wait for SMs.
        break;
      }
      if (end_token >= route_.totals->max_tokens) break;
      round_ = ctx_.state.later_round;
    }
    return true;
  }

 private:
  FERRY_WORK bool only_fills() const { return SendBuffer::is_pass(buffer_.step) || ctx_.beyond_budget; }
  /// Whether this block fills for the next round. Those beyond the budget do, or all if there are none such.
  FERRY_WORK bool fills_ahead() const {
    return buffer_.fills_ahead() &&
           (ctx_.beyond_budget || warp_.num_warps() == warp_.num_blocks() * warp_.warps_per_block());
  }

  // See `Stats::local_pass_ns`.
  FERRY_WORK void start_pass_clock() {
    if (warp_.index() == 0 && warp_.lane() == 0) ctx_.state.pass_began_ns = warp_.now_ns();
  }
  FERRY_WORK void stop_pass_clock() {
    if (warp_.index() != 0 || warp_.lane() != 0) return;
    warp_.add(&ctx_.state.counters.local_pass_ns,
              static_cast<uint64_t>(warp_.now_ns() - ctx_.state.pass_began_ns));
  }

  /// For all warps of the node. Each rank's last runs `on_last` before it signals the others.
  template <class OnLast>
  FERRY_WORK bool barrier(int32_t number, OnLast on_last) {
    Rounds<Warp> rounds(ctx_);
    rounds.close(number, [&] {
      if (warp_.lane() == 0) ctx_.state.tickets = 0;
      on_last();
    });
    // A peer that makes another call never comes to the barrier, and its header says why.
    return wait_for_headers(ctx_) && rounds.open(number + 1, 1);
  }

  FERRY_WORK void send_end_token(int32_t end_token) {
    ctx_.for_each_present([&](int32_t rank) {
      ctx_.slot(rank).head->end_tokens[ctx_.node.rank] = end_token;
      count_link(ctx_, rank, sizeof end_token);
    });
  }

  FERRY_WORK int32_t least_end_token() {
    int32_t least = route_.totals->max_tokens;
    for_each(warp_, ctx_.node.ranks, [&](int32_t rank) {
      if (!ctx_.excluded(rank)) least = min(least, ctx_.own_head().end_tokens[rank]);
    });
    return -maximum(warp_, -least);
  }

  WarpContext<Warp>& ctx_;
  Warp& warp_;
  const RouteView& route_;
  const SendBuffer& buffer_;
  BufferRound round_;
};

/// Begins a step of a high-throughput call. A local pass touches no slot, so it waits for none.
template <class Warp>
FERRY_WORK bool begin_step(WarpContext<Warp>& ctx, SendBuffer::Step step) {
  if (ctx.beyond_budget) return !sees_error(ctx);
  if (!SendBuffer::is_pass(step)) return begin_step(ctx);
  ctx.warp.let_next_kernel_start();
  return !sees_error(ctx);
}

/// Ends such a step. True for the last warp of the call's last step.
template <class Warp>
FERRY_WORK bool leave_step(WarpContext<Warp>& ctx, SendBuffer::Step step) {
  // A kernel that has failed, or has no round left, has not yet waited for its pass.
  if (SendBuffer::follows_pass(step)) ctx.warp.await_previous_kernel();
  if (!leave_step(ctx)) return false;
  State& state = ctx.state;
  if (step == SendBuffer::Step::kOneRound && ctx.warp.lane() == 0) state.buffer_round = state.later_round;
  return SendBuffer::ends_call(step);
}

}  // namespace ferry
