// Planning a high-throughput dispatch, before any row moves. Each rank sorts its routing (sort.hpp), the
// ranks exchange counts (counts.hpp), and each builds its task lists (tasks.hpp). The result is the route.
//
// The host cannot allocate the output before the counts are in, and the GPU would idle while it does. So
// the lists, which are small, go into memory that the host sized by a guess, and are built during that
// time. If the guess was too low, the step stops after the counts and the host runs the lists again.
#pragma once

#include "kernels/plan/counts.hpp"
#include "kernels/plan/fast/sort.hpp"
#include "kernels/plan/tasks.hpp"

namespace ferry {

/// The `Relay` of a group of one node. Across nodes it is a `ListRelay`: see internode/plan.hpp.
struct NoRelay {
  static constexpr bool kAcross = false;

  template <class Warp>
  FERRY_WORK NoRelay(WarpContext<Warp>& /*ctx*/, const PlanCall& /*call*/) {}
  static FERRY_WORK void end_step() {}
};

/// Returns whether the lists can be read now.
template <class Warp, class Relay, bool kHasFastPath>
FERRY_WORK bool count_and_publish(WarpContext<Warp>& ctx, Relay& relay, const PlanCall& call,
                                  TaskBuilder<Warp, Relay, kHasFastPath>& builder) {
  int32_t sorters = 0;
  if constexpr (kHasFastPath) sorters = fast_sorters(ctx, call.route.shape);
  const bool fast = sorters > 0;
  TopkSorter<Warp, Relay::kAcross> sorter(ctx, call, fast ? sorters : ctx.warp.num_warps());
  CountExchange<Warp, Relay> counts(ctx, relay, call);
  if (!fast) {
    sorter.sort();
  } else if constexpr (kHasFastPath) {
    FastSorter(ctx, call, sorter).count();
  }
  if (!counts.send(sorter)) return false;
  if (!fast) sorter.number();
  if constexpr (!Relay::kAcross) {
    if (counts.is_leader() && !counts.lay_out()) return false;
  }
  builder.clear_outputs();
  ctx.warp.sync();
  if (!fast) {
    // A warp that publishes only what it numbered itself needs no barrier.
    if (sorter.segment_tiles() != builder.tiles_each(0) && !grid_barrier(ctx)) return false;
    if (!builder.publish(0)) return false;
  } else if constexpr (kHasFastPath) {
    if (!FastSorter(ctx, call, sorter).publish() || !builder.end_publishing(0)) return false;
  }
  // The remote ranks' counts come with their first lists, which saves a trip over the network.
  if constexpr (Relay::kAcross) {
    if (counts.is_leader() && !(builder.await_published(0) && counts.lay_out())) return false;
    if (!grid_barrier(ctx)) return false;
  }
  counts.describe();
  return call.route.totals->rows <= call.room;
}

/// Opens a high-throughput dispatch that reuses a route.
template <class Relay, class Warp>
FERRY_WORK bool reopen(WarpContext<Warp>& ctx, const PlanCall& call) {
  if constexpr (Relay::kAcross) return Relay(ctx, call).open();
  if (call.opens && ctx.warp.index() == 0) send_header(ctx, signature_of(ctx, call));
  return true;
}

template <class Relay, bool kHasFastPath, class Warp>
FERRY_WORK void plan(WarpContext<Warp>& ctx, const PlanCall& call) {
  Relay relay(ctx, call);
  TaskBuilder<Warp, Relay, kHasFastPath> builder(ctx, relay, call);
  if (call.repeats() && !reopen<Relay>(ctx, call)) return;
  if (call.step != PlanStep::kAll || count_and_publish(ctx, relay, call, builder)) builder.run();
}

/// For a step that goes on to move the rows.
template <class Relay, class Warp>
FERRY_WORK bool plan_within(WarpContext<Warp>& ctx, const PlanCall& call) {
  plan<Relay, false>(ctx, call);
  if (has_failed(ctx) || !grid_barrier(ctx)) return false;
  if (ctx.warp.index() == 0) Relay(ctx, call).end_step();
  return !Relay::kAcross || grid_barrier(ctx);
}

template <class Warp>
FERRY_WORK void wait_for_peers(WarpContext<Warp>& ctx) {
  const Control& own = ctx.control(ctx.node.rank);
  if (ctx.warp.index() != 0) return;
  for (int32_t slot = 0; slot < kSlots; ++slot) {
    if (!await_done(ctx, slot, ctx.warp.load_flag(own.done[slot] + ctx.node.rank))) return;
  }
}

template <class Relay, class Warp>
FERRY_WORK void run_plan(Warp& warp, const Node& node, const PlanCall& call) {
  WarpContext<Warp> ctx(warp, node, call.halves);
  if (call.step == PlanStep::kWaitForPeers) {
    wait_for_peers(ctx);
  } else if (begin_step(ctx)) {
    plan<Relay, !Relay::kAcross && Warp::kLanes == kTileTokens>(ctx, call);
  }
  if (!leave_step(ctx)) return;
  Relay(ctx, call).end_step();
  // A local pass is due from now on: see `Stats::local_pass_ns`.
  if (ctx.has_headers && warp.lane() == 0) {
    ctx.state.buffer_round = {ctx.epoch};
    ctx.state.pass_began_ns = warp.now_ns();
  }
  if (report_failure(ctx)) poison_plan(ctx, call);
}

}  // namespace ferry
