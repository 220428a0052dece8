// The header that every rank sends to every rank of its node at the start of a call. Its signature shows that
// all make the same call (see common/signature.hpp), and its sequence number says which mode the sender is
// ready for.
#pragma once

#include "kernels/primitives/waits.hpp"

namespace ferry {

template <class Context>
FERRY_WORK void store_headers(Context& ctx, uint64_t signature, int32_t ready_tokens) {
  delay_stores(ctx.warp);
  ctx.for_each_present([&](int32_t rank) {
    ctx.warp.store_atomic(ctx.slot(rank).head->headers + ctx.node.rank,
                          {signature, CallHeader::sequence_for(ctx.epoch, ready_tokens)});
    count_link(ctx, rank, sizeof(CallHeader));
  });
}

/// For one warp. The header stands for all that the warp has written or seen written.
template <class Context>
FERRY_WORK void send_ready_header(Context& ctx, uint64_t signature, int32_t ready_tokens) {
  ctx.warp.release();
  store_headers(ctx, signature, ready_tokens);
}

/// The same for a high-throughput call, with the size of the batch. A rank whose call falls back from
/// low-latency mode sends this as its second header.
template <class Context>
FERRY_WORK void send_header(Context& ctx, uint64_t signature, int32_t tokens = 0) {
  ctx.for_each_present([&](int32_t rank) { ctx.slot(rank).head->tokens[ctx.node.rank] = tokens; });
  send_ready_header(ctx, signature, CallHeader::kHighThroughput);
}

/// For one warp, in a call whose data is all tagged.
template <class Context>
FERRY_WORK void send_tagged_header(Context& ctx, uint64_t signature, int32_t tokens) {
  store_headers(ctx, signature, tokens | CallHeader::kTagged);
}

/// For one warp, in a combine that sends `DirectRows`. The header stands for what earlier kernels wrote.
template <class Context>
FERRY_WORK void send_direct_header(Context& ctx, uint64_t signature, int32_t bits) {
  ctx.warp.release_earlier_kernels();
  store_headers(ctx, signature, bits | CallHeader::kDirect);
}

template <class Context>
FERRY_WORK CallHeader header_from(const Context& ctx, int32_t position) {
  return ctx.warp.load_flag(static_cast<const CallHeader*>(ctx.own_head().headers + position));
}

template <class Context>
FERRY_WORK bool has_header_from(const Context& ctx, int32_t position) {
  return is_of(header_from(ctx, position).sequence, ctx.epoch) || ctx.excluded(position);
}

// These two need the rank's header to have arrived.

/// An excluded or skipped rank counts as ready with no tokens.
template <class Context>
FERRY_WORK int32_t ready_tokens_of(const Context& ctx, int32_t position) {
  const uint64_t sequence = header_from(ctx, position).sequence;
  const int32_t ready_tokens =
      sequence == 0 || ctx.skipped(position) ? 0 : CallHeader::ready_tokens_in(sequence);
  return ready_tokens < 0 ? ready_tokens : ready_tokens & (CallHeader::kTagged - 1);
}

template <class Context>
FERRY_WORK uint64_t signature_from(const Context& ctx, int32_t position) {
  return header_from(ctx, position).signature;
}

/// Compares a peer's signature with this rank's, and notes its marks.
template <class Context>
FERRY_WORK bool accept_signature(Context& ctx, uint64_t theirs) {
  const uint64_t own = signature_from(ctx, ctx.node.rank) & ~Signature::kMarks;
  if (theirs == own) return true;
  if ((theirs & Signature::kFlag) != 0) ctx.warp.signal(&ctx.state.flagged, ctx.epoch);
  if ((theirs & Signature::kOverflow) != 0) {
    ctx.warp.signal(&ctx.state.overflowed, ctx.epoch << 12 | (theirs & Signature::kOverflow));
  }
  return (theirs & ~Signature::kMarks) == own;
}

template <class Context>
FERRY_WORK bool made_other_call(Context& ctx, int32_t position) {
  return !ctx.skipped(position) && !accept_signature(ctx, signature_from(ctx, position)) &&
         !ctx.excluded(position);
}

/// The marks of all signatures that this rank's warps have accepted in this call.
template <class Context>
FERRY_WORK uint64_t marks_received(const Context& ctx) {
  const uint64_t overflow = ctx.warp.load_flag(&ctx.state.overflowed) ^ ctx.epoch << 12;
  return (overflow <= Signature::kOverflow ? overflow : 0) |
         (ctx.warp.load_flag(&ctx.state.flagged) == ctx.epoch ? Signature::kFlag : 0);
}

/// Waits for the headers of this node, and checks that they agree. It must precede any use of what a peer
/// sent. Some lane calls `on_header(rank, ready_tokens)` for each.
template <class Context, class OnHeader>
FERRY_WORK bool wait_for_headers(Context& ctx, OnHeader on_header) {
  if (ctx.skips && ctx.warp.index() != 0) {
    if (!await_flags(ctx, &ctx.state.decided, ctx.epoch, ctx.node.rank)) return false;
  } else {
    if (!await_ranks<true>(
            ctx, [&](int32_t rank) { return has_header_from(ctx, rank); }, Wait::kForHeader)) {
      return false;
    }
    if (ctx.skips) decide_skips(ctx);
  }
  const auto differs = [&](int32_t rank) { return made_other_call(ctx, rank); };
  bool any = false;
  for_each(ctx.warp, ctx.node.ranks, [&](int32_t rank) {
    const int32_t ready_tokens = ready_tokens_of(ctx, rank);
    any = differs(rank) || any;
    on_header(rank, ready_tokens);
  });
  if (ctx.warp.ballot(any) != 0) return fail_suspecting(ctx, Failure::kMismatch, differs);
  ctx.has_headers = true;
  return true;
}

/// Returns at once if this warp has seen them before.
template <class Context>
FERRY_WORK bool wait_for_headers(Context& ctx) {
  return ctx.has_headers || wait_for_headers(ctx, [](int32_t /*rank*/, int32_t /*ready_tokens*/) {});
}

// The parts of a signature that only the device knows, and what follows from the peers' marks.

/// For the warp that opens a dispatch. The global scale lies in device memory, so it joins the form here.
template <class Context>
FERRY_WORK uint64_t signature_of(Context& ctx, const PlanCall& call) {
  uint64_t signature = call.signature | (call.repeats() ? call.route.totals->origin : 0);
  if (call.global_scale != nullptr) {
    const uint64_t change = bits_of(*call.global_scale) ^ bits_of(1.0F);
    ctx.warp.signal(ctx.state.global_scales + ctx.slot_index(), change);
    signature ^= change << 32;
  }
  const bool unexpected =
      call.expected_ranks != nullptr && ctx.warp.load_flag(&ctx.state.unexpected) == ctx.epoch;
  return unexpected ? signature | Signature::kFlag : signature;
}

/// The same for a combine, with the overflow mark of this rank.
template <class Context>
FERRY_WORK uint64_t signature_of(const Context& ctx, const CombineCall& call) {
  const RouteTotals& totals = *call.route.totals;
  return call.signature | totals.origin |
         (!call.route.may_drop && totals.dropped != 0 ? ctx.node.group_rank + 1 : 0);
}

/// For the lane that writes a dispatch's totals.
template <class Context>
FERRY_WORK void report_overflow(Context& ctx, const RouteView& route, const RouteTotals& totals) {
  if (route.may_drop || totals.dropped == 0) return;
  const int32_t capacity = route.expert_rows > 0 ? route.expert_rows : totals.rows;
  ctx.warp.signal(&ctx.node.report->overflow, Report::overflow_word(capacity, totals.dropped));
}

/// For the last warp of a combine: tells the host if any rank's rows were lost, and returns whether so.
template <class Context>
FERRY_WORK bool report_lost_rows(Context& ctx) {
  const uint64_t mark = ctx.warp.shuffle(marks_received(ctx) & Signature::kOverflow, 0);
  if (mark != 0 && ctx.warp.lane() == 0) ctx.warp.signal(&ctx.node.report->lost_rows, mark);
  return mark != 0;
}

}  // namespace ferry
