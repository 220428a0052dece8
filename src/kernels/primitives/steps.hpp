// How a step begins and ends. Calls take the `kSlots` slots of every window in turn. A call may use its slot
// once all ranks have said that they are done with the call that had it before. They nearly always have, so
// no barrier opens a call.
#pragma once

#include "kernels/primitives/headers.hpp"

namespace ferry {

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
  if (ctx.any_rank([&](int32_t rank) { return !free(rank); }) || warp.ballot(trouble != 0) != 0) {
    return !sees_error(ctx) && (ctx.skips || none_to_skip(ctx)) && await_ranks(ctx, free);
  }
  warp.acquire();
  return true;
}

/// Returns the first of the next `count` work items, which the rank's warps take in order.
template <class Context>
FERRY_WORK int64_t take_tickets(Context& ctx, int32_t count) {
  uint64_t* const counter = ctx.beyond_budget ? &ctx.state.send_tickets : &ctx.state.tickets;
  const uint64_t first = ctx.warp.lane() == 0 ? ctx.warp.add(counter, uint64_t(count)) : 0;
  return static_cast<int64_t>(ctx.warp.shuffle(first, 0));
}

/// The accesses that a signal must follow. Loads need no fence: see `Warp::release_loads`. At the end of a
/// low-latency call they are all that is left, because its stores to the windows precede its header or are
/// awaited as tagged data. Only `DirectRows` may still be on their way, to a place that no other rank writes.
enum class After { kLoads, kLoadsAndStores };

/// The exceptions: a call that clears its tags, and windows that their owner frees once its peers are done.
template <class Context>
FERRY_WORK bool ends_with_stores(const Context& ctx) {
  return clears_tags(ctx.epoch) || ctx.node.await_readers;
}

/// For all warps. True in one warp of the last block to get here, which follows the others' accesses. `fast`
/// says that this block is on the fast path, and has not failed. If all are, the counter may be `kept` full.
template <class Context>
FERRY_WORK bool is_last_warp(Context& ctx, uint64_t* counter, bool fast = false,
                             After after = After::kLoadsAndStores, bool kept = false) {
  auto& warp = ctx.warp;
  flush_link_bytes(ctx);
  warp.sync_block(true);
  if (warp.warp_in_block() != 0) return false;
  // The upper half of the counter spares the fast path a load, which would tell it that no block has failed.
  constexpr uint64_t kMayHaveFailed = uint64_t{1} << 32;
  uint64_t before = 0;
  if (warp.lane() == 0 && fast && after == After::kLoads) {
    before = warp.arrive_after_loads(counter, 1);
  } else if (warp.lane() == 0) {
    before = warp.arrive(counter, fast ? 1 : 1 + kMayHaveFailed);
  }
  warp.sync();
  before = warp.shuffle(before, 0);
  if (static_cast<int32_t>(before % kMayHaveFailed) + 1 != warp.num_blocks()) return false;
  ctx.all_fast = fast && before < kMayHaveFailed;
  if (warp.lane() == 0 && !(kept && ctx.all_fast)) *counter = 0;
  return true;
}

/// For the last warp of a send half.
template <class Context>
FERRY_WORK void keep_sent_epoch(Context& ctx) {
  if (ctx.warp.lane() != 0) return;
  ctx.state.epoch = ctx.state.sent_epochs[ctx.halves.epoch_index] = ctx.epoch;
  ctx.state.arrivals = ctx.state.send_tickets = 0;
}

/// Ends the sending of a low-latency call, or a send half, for all warps. Unless the call has failed, the
/// last runs `send_header`. A send half needs no `leave_step` after this.
template <class Context, class SendHeader>
FERRY_WORK void end_sending(Context& ctx, SendHeader send_header) {
  if (!is_last_warp(ctx, &ctx.state.senders)) return;
  if (!ctx.halves.receives()) keep_sent_epoch(ctx);
  if (!has_failed(ctx)) {
    send_header();
    ctx.warp.wake_peers();
    flush_link_bytes(ctx);
  } else if (!ctx.halves.receives()) {
    report_failure(ctx);
  }
}

/// The same for a call that has sent its header already.
template <class Context>
FERRY_WORK void end_sending_after_header(Context& ctx) {
  ctx.halves.receives() ? flush_link_bytes(ctx) : end_sending(ctx, [] {});
}

/// Ends this warp's part of a step. True for the last to leave. `left_last` says that it has done so already.
template <class Context>
FERRY_WORK bool leave_step(Context& ctx, bool left_last = false) {
  if (!left_last && !is_last_warp(ctx, &ctx.state.exits)) return false;
  State& state = ctx.state;
  if (ctx.warp.lane() == 0) {
    state.tickets = state.send_tickets = state.senders = state.arrivals = state.bad_ids = 0;
  }
  return true;
}

/// Waits until all ranks of the node are done with a call.
template <class Context>
FERRY_WORK bool await_done(Context& ctx, int32_t slot, uint64_t epoch) {
  const uint64_t* done = ctx.control(ctx.node.rank).done[slot];
  return await_ranks(ctx, [&](int32_t rank) { return ctx.warp.load_flag(done + rank) >= epoch; });
}

/// Tells the peers that this rank is done with the slot, and with their rows.
template <class Context>
FERRY_WORK void signal_done(Context& ctx, After after) {
  if (after == After::kLoads) {
    ctx.warp.release_loads();
  } else {
    ctx.warp.release();
  }
  ctx.for_each_present([&](int32_t rank) {
    ctx.warp.signal(ctx.control(rank).done[ctx.slot_index()] + ctx.node.rank, ctx.epoch);
    count_link(ctx, rank, sizeof ctx.epoch);
  });
  flush_link_bytes(ctx);
}

/// For the last warp of a call that has seen all headers and has not failed: `signal_done`. With
/// `await_readers` it also waits until the peers are done.
template <class Context>
FERRY_WORK bool free_slot(Context& ctx, bool await_readers, After after = After::kLoadsAndStores) {
  if (clears_tags(ctx.epoch)) ctx.warp.fill(ctx.slot(ctx.node.rank).tagged, 0, kTaggedBytes);
  if (ends_with_stores(ctx)) after = After::kLoadsAndStores;
  await_readers = await_readers || (ctx.node.await_readers && ctx.halves.sends());
  if (await_readers) delay_stores(ctx.warp);
  signal_done(ctx, after);
  if (ctx.halves.sends() && ctx.warp.lane() == 0) ctx.state.epoch = ctx.epoch;
  return !await_readers || await_done(ctx, ctx.slot_index(), ctx.epoch);
}

/// The same for the last warp of a high-throughput call.
template <class Context>
FERRY_WORK bool complete_call(Context& ctx, bool await_readers) {
  if (!ctx.halves.sends() && ctx.warp.lane() == 0) ++ctx.state.counters.fallbacks;
  return !has_failed(ctx) && wait_for_headers(ctx) && free_slot(ctx, await_readers);
}

}  // namespace ferry
