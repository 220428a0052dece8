// Keeps the running totals behind `Exchange::stats`, in the rank's own window.
#pragma once

#include "kernels/primitives/context.hpp"

namespace ferry {

/// Notes bytes that this lane read from or wrote to a peer's window.
template <class Context>
FERRY_WORK void count_link(Context& ctx, int32_t peer, int64_t bytes) {
  ctx.link_bytes += peer == ctx.node.rank ? 0 : bytes;
}

template <class Context>
FERRY_WORK void flush_link_bytes(Context& ctx) {
  if (ctx.link_bytes != 0) {
    ctx.warp.add(ctx.state.counters.link_bytes + ctx.warp.block_index() % Counters::kLinkWords,
                 static_cast<uint64_t>(ctx.link_bytes));
  }
  ctx.link_bytes = 0;
}

/// Starts or stops the clock of the wait for a rank. However many warps wait, each moment counts once.
template <class Context>
FERRY_WORK void time_wait(Context& ctx, int32_t position, bool missing) {
  uint64_t* since = ctx.state.awaited_since + position;
  if ((ctx.warp.load_flag(since) != 0) == missing) return;
  const auto now = static_cast<uint64_t>(ctx.warp.now_ns());
  const uint64_t before = ctx.warp.swap(since, missing ? now : 0);
  if (before != 0 && now > before) {
    ctx.warp.add(ctx.state.counters.wait_ns + ctx.group_rank(position), now - before);
  }
}

}  // namespace ferry
