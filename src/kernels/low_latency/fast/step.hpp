// How a step begins, waits and ends on a fast path: see `FastPath`.
//
// This folder serves the usual small call within one node, on warps of 32 lanes. It speaks the protocol of
// the general code in the folder above, so ranks on either path work together. It is written for size: an
// instruction that waits for the one before costs 2.5 ns, and a kernel must stay within about 2000 of them.
// Whatever is rare is therefore out of line, or left to the general code.
//
// A block gives up, and goes on in the general code, for only two kinds of reason: the call has failed, or
// it has seen something that every block of the rank will see too. So the two need not share out work alike.
#pragma once

#include "kernels/low_latency/mode.hpp"

namespace ferry {

template <class Warp>
FERRY_OUT_OF_LINE bool begin_step_slowly(WarpArgument<Warp> warp, const Node& node, Halves halves) {
  WarpContext<Warp> ctx(warp, node, halves);
  return begin_step(ctx);
}

/// Waits for the headers, and then lets time pass for `peer`. No polls in the result mean that the call has
/// failed.
template <class Warp>
FERRY_OUT_OF_LINE Deadline wait_slowly(WarpArgument<Warp> warp, const Node& node, Halves halves,
                                       Deadline deadline, int32_t peer) {
  WarpContext<Warp> ctx(warp, node, halves);
  if (!wait_for_headers(ctx) || !idle_for(ctx, deadline, peer)) return {};
  deadline.polls = max(deadline.polls, Warp::kFastPathPolls);
  return deadline;
}

template <class Warp>
FERRY_OUT_OF_LINE void report_failed_send(WarpArgument<Warp> warp, const Node& node, Halves halves) {
  WarpContext<Warp> ctx(warp, node, halves);
  report_failure(ctx);
}

/// It never holds if a block has failed.
template <class Warp>
FERRY_WORK bool have_all_arrived(WarpContext<Warp>& ctx) {
  const uint64_t blocks = ctx.warp.num_blocks();
  return ctx.warp.ballot(ctx.warp.load_flag(&ctx.state.senders) != blocks) == 0;
}

template <class Warp>
FERRY_OUT_OF_LINE bool await_own_blocks_slowly(WarpArgument<Warp> warp, const Node& node, Halves halves) {
  WarpContext<Warp> ctx(warp, node, halves);
  return await_own_warps(ctx, [&] { return have_all_arrived(ctx); });
}

/// What a warp sees in one look at the node's headers. The first two are ready, and the second says that
/// some `CallHeader` has that bit.
enum class Headers { kReady, kSplit, kMissing, kUnusual };

template <class Warp>
class FastStep {
 public:
  /// With this many blocks, one that has a job of its own takes no rows.
  static constexpr int32_t kManyBlocks = 8;

  FERRY_WORK FastStep(Warp& warp, const Node& node, Halves halves)
      : ctx(warp, node, halves), loaded_epoch_(ctx.load_epoch()) {
    ctx.fast_path = true;
    ctx.set_epoch(0);
  }

  WarpContext<Warp> ctx;

  /// Must precede any use of `ctx.epoch` or of the slot. It waits for the load of the epoch.
  FERRY_WORK void take_epoch() { ctx.set_epoch(opaque(loaded_epoch_)); }

  /// For one warp of each block: the fast path's `begin_step`.
  FERRY_WORK bool begin() {
    Warp& warp = ctx.warp;
    const Control& own = ctx.control(ctx.node.rank);
    const bool excludes = ctx.state.excluded_ranks.any != 0;
    if (!ctx.halves.sends()) return !excludes;
    uint64_t slow = warp.load_flag(&own.error_word) | warp.load_flag(&own.any_to_skip);
    for_ranks([&](int32_t rank) {
      // The flags of all slots are loaded, so that the loads need not wait for the epoch.
      uint64_t flags[kSlots];
      for (int32_t slot = 0; slot < kSlots; ++slot) flags[slot] = warp.load_flag(own.done[slot] + rank);
      const uint64_t epoch = opaque(loaded_epoch_) + 1;
      uint64_t last = flags[0];
      for (int32_t slot = 1; slot < kSlots; ++slot) {
        last = epoch % kSlots == static_cast<uint64_t>(slot) ? flags[slot] : last;
      }
      slow |= last + kSlots >= epoch ? 0 : 1;
    });
    if (excludes) return false;
    if (warp.ballot(slow != 0) != 0) {
      return warp.ballot(begin_step_slowly<Warp>(warp, ctx.node, ctx.halves)) != 0;
    }
    warp.acquire();
    return true;
  }

  /// A header is usual if it has this `signature`, is ready, and of the bits in `mask` has those in `bits`.
  FERRY_WORK Headers look(uint64_t signature, int32_t mask = 0, int32_t bits = 0) {
    // The kind of header that matters most has the highest value.
    int32_t worst = 0;
    for_ranks([&](int32_t rank) {
      const CallHeader header = header_from(ctx, rank);
      const int32_t ready = CallHeader::ready_tokens_in(header.sequence);
      const bool usual = (ready & (mask | 1 << 31)) == bits && header.signature == signature;
      Headers kind = (ready & CallHeader::kSplit) != 0 ? Headers::kSplit : Headers::kReady;
      if (!usual) kind = Headers::kUnusual;
      worst = max(worst, static_cast<int32_t>(is_of(header.sequence, ctx.epoch) ? kind : Headers::kMissing));
    });
    return static_cast<Headers>(maximum(ctx.warp, worst));
  }

  /// The fast path's `wait_for_headers`. Returns false unless all are usual.
  FERRY_WORK bool await_headers(uint64_t signature, int32_t mask = 0, int32_t bits = 0) {
    FERRY_ROLLED
    for (Deadline deadline;;) {
      const Headers headers = look(signature, mask, bits);
      some_split_ = headers == Headers::kSplit;
      if (headers < Headers::kMissing) break;
      if (headers == Headers::kUnusual || !keep_waiting(deadline, [] { return kNobody; })) return false;
    }
    ctx.warp.acquire();
    return true;
  }

  /// After `end_sending` with a `last_block`: waits until all blocks of this rank have got there. That is a
  /// fence and a flag's trip sooner than the headers come.
  FERRY_WORK bool await_own_blocks() {
    Warp& warp = ctx.warp;
    FERRY_ROLLED
    for (uint32_t polls = 0; !have_all_arrived(ctx); ++polls) {
      if (polls == Warp::kFastPathPolls) {
        return warp.ballot(await_own_blocks_slowly<Warp>(warp, ctx.node, ctx.halves)) != 0;
      }
      warp.idle(0);
    }
    warp.acquire();
    return true;
  }

  /// After a poll that was in vain. `missing()` is the rank that this lane waits for, if any.
  template <class Missing>
  FERRY_WORK bool keep_waiting(Deadline& deadline, Missing missing) {
    ctx.warp.idle(0);
    if (deadline.polls < Warp::kFastPathPolls) {
      ++deadline.polls;
      return true;
    }
    // The shuffle tells the compiler that all lanes agree.
    deadline = ctx.warp.shuffle(wait_slowly<Warp>(ctx.warp, ctx.node, ctx.halves, deadline, missing()), 0);
    return deadline.polls != 0;
  }

  /// The fast path's `end_sending`, for all warps. If `header_follows`, the last to arrive sends the header.
  /// Its fence makes that block late for the receive half, so a whole call may leave it to its `last_block`.
  FERRY_WORK void end_sending(bool header_follows, uint64_t signature, int32_t ready_tokens,
                              bool last_block = false) {
    if (!header_follows && ctx.halves.receives()) return;
    last_block = last_block && ctx.halves.receives();
    const bool last = is_last_warp(ctx, &ctx.state.senders, true, After::kLoadsAndStores, last_block);
    if (!(last_block ? ctx.warp.index() == ctx.warp.num_blocks() - 1 : last)) return;
    if (!last) ctx.all_fast = await_own_blocks();
    // Only a failure makes one block of several give up here.
    if (!ctx.all_fast) {
      if (!ctx.halves.receives()) report_failed_send<Warp>(ctx.warp, ctx.node, ctx.halves);
    } else if (header_follows) {
      send_ready_header(ctx, signature, ready_tokens);
      ctx.warp.wake_peers();
    }
    if (!ctx.halves.receives()) keep_sent_epoch(ctx);
    flush_link_bytes(ctx);
  }

  /// The fast path's `end_low_latency`, for all warps, whether or not they are `ok`. Returns false in the
  /// last warp if the general code must do the rest.
  FERRY_WORK bool end(bool ok, After after, bool await_readers, StepProgress& progress) {
    Warp& warp = ctx.warp;
    const bool peers_run = await_readers && !some_split_;
    await_readers = ctx.halves.sends() && (await_readers || ctx.node.await_readers);
    // The next kernel's blocks must not take the SMs of a rank that shares this GPU and that this call waits
    // for. So they may start only when the block has all that it waited for, and the readers have their SMs.
    ok = warp.sync_block(ok);
    if (warp.warp_in_block() == 0 && (!await_readers || peers_run)) warp.let_next_kernel_start();
    if (ends_with_stores(ctx)) after = After::kLoadsAndStores;
    if (!is_last_warp(ctx, &ctx.state.exits, ok, after)) return true;
    progress.left_last = true;
    if (!ctx.all_fast || clears_tags(ctx.epoch)) return false;
    if (await_readers) delay_stores(warp);
    signal_done(ctx, ctx.node.await_readers ? After::kLoadsAndStores : After::kLoads);
    const uint64_t* done = ctx.control(ctx.node.rank).done[ctx.slot_index()];
    FERRY_ROLLED
    for (uint32_t polls = 0; await_readers; ++polls) {
      int32_t reading = 0;
      for_ranks([&](int32_t rank) { reading |= warp.load_flag(done + rank) >= ctx.epoch ? 0 : 1; });
      if (warp.ballot(reading != 0) == 0) break;
      if (polls == Warp::kFastPathPolls) return false;
      warp.idle(0);
    }
    if (await_readers) warp.acquire();
    if (warp.lane() != 0) return true;
    if (ctx.halves.sends()) ctx.state.epoch = ctx.epoch;
    ctx.state.tickets = ctx.state.send_tickets = ctx.state.senders = 0;
    return true;
  }

 private:
  /// Calls `read(rank)` in some lane for each rank. Spare lanes repeat the last, which saves a branch.
  template <class Read>
  FERRY_WORK void for_ranks(Read read) const {
    int32_t base = 0;
    FERRY_ROLLED
    do {
      read(min(base + ctx.warp.lane(), ctx.node.ranks - 1));
    } while ((base += Warp::kLanes) < ctx.node.ranks);
  }

  const uint64_t loaded_epoch_;
  bool some_split_ = true;  ///< Unless the headers have shown that no rank's call is in halves.
};

}  // namespace ferry
