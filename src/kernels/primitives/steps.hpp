// How a step begins and ends. Calls take the `kSlots` slots of every window in turn. A call may use its slot
// once all ranks have said that they are done with the call that had it before. They nearly always have, so
// no barrier opens a call.
#pragma once

#include "kernels/primitives/headers.hpp"

namespace ferry {

/// Starts to fetch what a low-latency step reads once it knows its slot, while it finds that out.
template <class Warp>
FERRY_WORK void prefetch_flags(Warp& warp, const Node& node) {
  if (warp.index() != 0 || warp.lane() >= kSlots) return;
  std::byte* window = node.windows[node.rank];
  const Control& control = *at_offset<Control>(window, 0);
  const SlotHead& head = *at_offset<SlotHead>(window, node.layout.slot_offset(warp.lane()));
  warp.prefetch_line(control.done[warp.lane()]);
  warp.prefetch_line(head.headers);
  warp.prefetch_line(head.headers + min(node.ranks, 8) - 1);
  warp.prefetch_line(&control.error_word);
  warp.prefetch_line(&control.state.senders);
  warp.prefetch_line(&control.state.exits);
}

/// Waits until the slot is free. It must precede any use of the slot.
template <class Context>
FERRY_WORK bool begin_step(Context& ctx) {
  if (!ctx.halves.sends()) return !sees_error(ctx);
  auto& warp = ctx.warp;
  const Control& own = ctx.control(ctx.node.rank);
  // One after the other, these loads would be much of a low-latency call's time.
  const uint64_t trouble = warp.load_flag(&own.error_word) | warp.load_flag(&own.any_to_skip);
  const uint64_t* done = own.done[ctx.slot_index()];
  const auto free = [&](int32_t rank) { return warp.load_flag(done + rank) + kSlots >= ctx.epoch; };
  const bool busy = ctx.any_rank([&](int32_t rank) { return !free(rank); }) ||
                    (ctx.fast_path && ctx.state.excluded_ranks.any != 0);
  if (busy || warp.ballot(trouble != 0) != 0) {
    return !ctx.fast_path && !sees_error(ctx) && (ctx.skips || none_to_skip(ctx)) && await_ranks(ctx, free);
  }
  warp.acquire();
  return true;
}

/// Returns the first of the next `count` work items, which the rank's warps take in order.
template <class Context>
FERRY_WORK int64_t take_tickets(Context& ctx, int32_t count) {
  const uint64_t first = ctx.warp.lane() == 0 ? ctx.warp.add(&ctx.state.tickets, uint64_t(count)) : 0;
  return static_cast<int64_t>(ctx.warp.shuffle(first, 0));
}

/// For all warps. True in one warp of the last block to get here, which sees all that the others wrote.
template <class Context>
FERRY_WORK bool is_last_warp(Context& ctx, uint64_t* counter) {
  flush_link_bytes(ctx);
  ctx.warp.sync_block(true);
  return ctx.warp.warp_in_block() == 0 && arrives_last(ctx.warp, counter, ctx.warp.num_blocks());
}

/// Ends the sending of a low-latency call, or a send half, for all warps. Unless the call has failed, the
/// last runs `send_header`. A send half needs no `leave_step` after this.
template <class Context, class SendHeader>
FERRY_WORK void end_sending(Context& ctx, SendHeader send_header) {
  if (!is_last_warp(ctx, &ctx.state.senders)) return;
  if (!ctx.halves.receives() && ctx.warp.lane() == 0) {
    ctx.state.epoch = ctx.state.sent_epochs[ctx.halves.epoch_index] = ctx.epoch;
    ctx.state.arrivals = 0;
  }
  if (!has_failed(ctx)) {
    send_header();
    ctx.warp.wake_peers();
    flush_link_bytes(ctx);
  } else if (!ctx.halves.receives()) {
    report_failure(ctx);
  }
}

/// Ends this warp's part of a step. True for the last to leave.
template <class Context>
FERRY_WORK bool leave_step(Context& ctx) {
  if (!is_last_warp(ctx, &ctx.state.exits)) return false;
  if (ctx.warp.lane() == 0) ctx.state.tickets = ctx.state.arrivals = ctx.state.bad_ids = 0;
  return true;
}

/// Waits until all ranks of the node are done with a call.
template <class Context>
FERRY_WORK bool await_done(Context& ctx, int32_t slot, uint64_t epoch) {
  const uint64_t* done = ctx.control(ctx.node.rank).done[slot];
  return await_ranks(ctx, [&](int32_t rank) { return ctx.warp.load_flag(done + rank) >= epoch; });
}

/// For the last warp of a call that has seen all headers and has not failed: tells the peers that this rank
/// is done with the slot. With `await_readers` it also waits until they are.
template <class Context>
FERRY_WORK bool free_slot(Context& ctx, bool await_readers) {
  signal_all(
      ctx, [&](int32_t rank) { return ctx.control(rank).done[ctx.slot_index()] + ctx.node.rank; }, ctx.epoch);
  flush_link_bytes(ctx);
  if (ctx.halves.sends() && ctx.warp.lane() == 0) ctx.state.epoch = ctx.epoch;
  return !(await_readers || (ctx.node.await_readers && ctx.halves.sends())) ||
         await_done(ctx, ctx.slot_index(), ctx.epoch);
}

/// The same for the last warp of any call.
template <class Context>
FERRY_WORK bool complete_call(Context& ctx, bool await_readers) {
  return !has_failed(ctx) && wait_for_headers(ctx) && free_slot(ctx, await_readers);
}

}  // namespace ferry
