// The steps that a device runs, from their start to the report of a failure. `kAcross` is `Node::across()`.
//
// A step is a whole call or one of its halves. It is quick if every rank's batch is small, and otherwise it
// streams, all of it in the receive half. The streaming fan-out mover is made only when it is needed, since
// its buffers are the scratch memory of a quick dispatch.
#pragma once

#include "protocol/parcel_receive.hpp"
#include "protocol/plan.hpp"
#include "protocol/quick_combine.hpp"
#include "protocol/relay_combine.hpp"
#include "protocol/relay_dispatch.hpp"

namespace ferry {

template <bool kAcross, class Team>
FERRY_WORK bool prepare_to_stream(Worker<Team>& worker, const DispatchCall& call, bool offered) {
  if (!call.planned()) return reopen<kAcross>(worker, call.plan);
  return !offered || plan_within<kAcross>(worker, call.plan);
}

/// Without `kMayBeQuick`, a step is only for a call that the host knows to stream.
template <bool kAcross, bool kMayBeQuick = true, class Team, class Spreader, class MakeMover>
FERRY_WORK void run_dispatch(Team& team, Spreader& spreader, MakeMover make_mover, const Node& node,
                             const DispatchCall& call, Pace pace) {
  using Mover = decltype(make_mover());
  using Stream = std::conditional_t<kAcross, DispatchRelay<Team, Mover>, Dispatcher<Team, Mover>>;
  const PlanCall& plan = call.plan;
  Worker<Team> worker(team, node, plan.turn);
  Outcome outcome = Outcome::kStreams;
  if (kMayBeQuick && call.quick()) {
    const bool sound =
        !plan.turn.sends() || ParcelSender<Team, Spreader, kAcross>(worker, spreader, call, pace).run();
    if (!plan.turn.receives()) return;
    outcome = ParcelReceiver<Team, Spreader, kAcross>(worker, spreader, call, pace).run(sound);
  }
  if (outcome == Outcome::kStreams && team.narrow(pace.crews) && worker.begin() &&
      prepare_to_stream<kAcross>(worker, call, kMayBeQuick && call.offers)) {
    Mover mover = make_mover();
    Stream(worker, mover, call, pace).run();
    mover.drain();
  }

  if (!worker.leave()) return;
  const bool streamed = outcome == Outcome::kStreams;
  if (worker.complete(plan.signature, kAcross && streamed)) {
    if (!streamed) count_kept(worker, call);
    if constexpr (kAcross) {
      streamed ? Stream::complete(worker, call) : Post<Team>(worker, plan.route, plan.signature).complete();
    } else {
      return;
    }
  }
  if (!worker.report_failure()) return;
  spoil_plan(worker, plan);
  team.fill(call.fields[0].output, 0xff, call.rows * call.fields[0].bytes);
  team.fill(call.fields[1].output, 0xff, call.scale_map.total_bytes);
}

template <bool kAcross, class Team>
FERRY_WORK bool prepare_to_stream(Worker<Team>& worker, const CombineCall& call, bool greeted) {
  if (!greeted && worker.team.worker() == 0) worker.greet(call.signature);
  if constexpr (kAcross) return clear_channels(worker, call.route, call.signature, false);
  return true;
}

template <bool kAcross, bool kMayBeQuick = true, class Team, class Mover>
FERRY_WORK void run_combine(Team& team, Mover& mover, const Node& node, const CombineCall& call, Pace pace) {
  using Stream = std::conditional_t<kAcross, CombineRelay<Team, Mover>, Combiner<Team, Mover>>;
  Worker<Team> worker(team, node, call.turn);
  QuickCombiner<Team, Mover, kAcross> quick(worker, mover, call, pace);
  Outcome outcome = Outcome::kStreams;
  const bool applies = kMayBeQuick && quick.applies();
  if (applies || (kMayBeQuick && !call.turn.receives())) {
    const bool sound = !call.turn.sends() || quick.send();
    if (!call.turn.receives()) return;
    outcome = quick.receive(sound);
  }
  if (outcome == Outcome::kStreams && team.narrow(pace.crews) && worker.begin() &&
      prepare_to_stream<kAcross>(worker, call, applies || !call.turn.sends())) {
    Stream(worker, mover, call, pace).run();
    mover.settle();
  }

  if (!worker.leave()) return;
  const bool streamed = outcome == Outcome::kStreams;
  // After a whole call, the caller may overwrite rows that are read in place.
  const bool lingers =
      (kAcross && streamed) || (call.direct_offset != Placement::kStaged && call.turn.sends());
  if (worker.complete(call.signature, lingers)) {
    if constexpr (kAcross) {
      streamed ? Stream(worker, mover, call, pace).complete()
               : Post<Team>(worker, call.route, call.signature).complete();
    } else {
      return;
    }
  }
  if (!worker.report_failure()) return;
  team.fill(call.output, 0xff, call.route.tokens * call.row_bytes);
  if (call.has_scalars) {
    team.fill(reinterpret_cast<std::byte*>(call.scalars_out), 0xff,
              int64_t{call.route.tokens} * call.route.shape.width * 4);
  }
}

/// For a device that chooses at run time: calls `step` with `Node::across()` as a constant.
template <class Step>
void with_reach(const Node& node, Step step) {
  node.across() ? step(std::true_type{}) : step(std::false_type{});
}

}  // namespace ferry
