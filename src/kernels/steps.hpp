// The steps that a device runs, from their start to the report of a failure.
//
// A step is a whole call or one of its halves. It is quick if every rank's batch is small, and otherwise it
// streams, all of it in the receive half. The streaming fan-out mover is made only when it is needed, since
// its buffers are the scratch memory of a quick dispatch.
#pragma once

#include "kernels/low_latency/dispatch_receive.hpp"
#include "kernels/plan/plan.hpp"
#include "kernels/low_latency/combine.hpp"
#include "kernels/internode/high_throughput_combine.hpp"
#include "kernels/internode/high_throughput_dispatch.hpp"

namespace ferry {

template <bool kAcross, class Team>
FERRY_WORK bool prepare_to_stream(Worker<Team>& worker, const DispatchCall& call, bool offered) {
  if (!call.planned()) return reopen<kAcross>(worker, call.plan);
  return !offered || plan_within<kAcross>(worker, call.plan);
}

/// For the last worker of a step that may have failed.
template <class Team>
FERRY_WORK void spoil_if_failed(Worker<Team>& worker, const DispatchCall& call) {
  if (!worker.report_failure()) return;
  spoil_plan(worker, call.plan);
  worker.team.fill(call.fields[0].output, 0xff, call.rows * call.fields[0].bytes);
  worker.team.fill(call.fields[1].output, 0xff, call.scale_map.total_bytes);
}

template <class Team>
FERRY_WORK void fill_with_nan(Worker<Team>& worker, const CombineCall& call) {
  worker.team.fill(call.output, 0xff, call.route.tokens * call.row_bytes);
  if (call.has_scalars) {
    worker.team.fill(reinterpret_cast<std::byte*>(call.scalars_out), 0xff,
                     int64_t{call.route.tokens} * call.route.shape.width * 4);
  }
}

template <class Team>
FERRY_WORK void spoil_if_failed(Worker<Team>& worker, const CombineCall& call) {
  if (worker.report_failure()) fill_with_nan(worker, call);
}

/// Ends a quick call's receive half, for all workers. `last_words` is for the last, if all went well. It
/// repeats the end of a call that streams, so that all the code of a quick one is in one stretch.
template <bool kAcross, class Team, class Call, class LastWords>
FERRY_WORK void end_quickly(Worker<Team>& worker, const Call& call, const RouteView& route, bool lingers,
                            LastWords last_words) {
  worker.hasty = false;
  if (!worker.leave()) return;
  if (worker.skips) fail_if_overtaken(worker);
  if (!worker.failed() && worker.free_slot(lingers)) {
    last_words();
    if constexpr (!kAcross) return;
    Post<Team>(worker, route).complete();
  }
  spoil_if_failed(worker, call);
}

/// Returns whether the step is over. If not, it streams, or after a `kHasty` attempt it starts again.
template <Scope kScope, bool kHasty, class Team, class Spreader>
FERRY_WORK bool run_quick_dispatch(Team& team, Spreader& spreader, const Node& node, const DispatchCall& call,
                                   Pace pace, uint64_t* arrivals = nullptr) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Sender = ParcelSender<Team, Spreader, kAcross>;
  const PlanCall& plan = call.plan;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && plan.turn.sends());
  if (kHasty && plan.turn.skips) return false;
  prefetch_flags(team, node);
  const Shares shares = sends ? Sender::start(team, spreader, call, pace) : Shares(0, 1, 0, 1);
  Worker<Team> worker(team, node, plan.turn);
  worker.hasty = kHasty;
  worker.skips = !kHasty && !kAcross && plan.turn.skips;
  const bool sound = !sends || Sender(worker, spreader, call, pace).run(shares);
  if (kScope == Scope::kSend || !plan.turn.receives()) return sound || !kHasty;

  const Outcome outcome = ParcelReceiver<Team, Spreader, kAcross>(worker, spreader, call, pace).run(sound);
  if (arrivals != nullptr) *arrivals = worker.arrivals;
  if (kAcross && outcome == Outcome::kStreams) worker.flush_link_bytes();
  if (outcome == Outcome::kStreams || (kHasty && outcome == Outcome::kFailed)) return false;
  end_quickly<kAcross>(worker, call, plan.route, false, [&] { count_kept(worker, call); });
  return true;
}

template <Scope kScope, class Team, class Spreader, class MakeMover>
FERRY_WORK void run_dispatch(Team& team, Spreader& spreader, MakeMover make_mover, const Node& node,
                             const DispatchCall& call, Pace pace) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Mover = decltype(make_mover());
  using Stream = std::conditional_t<kAcross, DispatchRelay<Team, Mover>, Dispatcher<Team, Mover>>;
  const PlanCall& plan = call.plan;
  const bool quick = kScope != Scope::kStream && call.quick();
  uint64_t arrivals = 0;
  if ((quick && run_quick_dispatch<kScope, false>(team, spreader, node, call, pace, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  Worker<Team> worker(team, node, plan.turn);
  worker.arrivals = arrivals;
  if (team.narrow(pace.crews) && worker.begin() && prepare_to_stream<kAcross>(worker, call, quick)) {
    Mover mover = make_mover();
    Stream(worker, mover, call, pace).run();
    mover.drain();
  }
  if (!worker.leave()) return;
  if (worker.complete(kAcross)) {
    if constexpr (kAcross) Stream::complete(worker, call);
  }
  spoil_if_failed(worker, call);
}

template <bool kAcross, class Team>
FERRY_WORK bool prepare_to_stream(Worker<Team>& worker, const CombineCall& call, bool greeted) {
  if (!greeted && worker.team.worker() == 0) worker.greet(call.signature | overflow_mark(worker, call.route));
  if constexpr (kAcross) return clear_channels(worker, call.route);
  return true;
}

/// After a whole call, the caller may overwrite rows that are read in place.
FERRY_WORK bool lingers(const CombineCall& call) {
  return call.direct_offset != Placement::kStaged && call.turn.sends();
}

/// As `run_quick_dispatch`.
template <Scope kScope, bool kHasty, class Team, class Mover>
FERRY_WORK bool run_quick_combine(Team& team, Mover& mover, const Node& node, const CombineCall& call,
                                  Pace pace, uint64_t* arrivals = nullptr) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  const bool sends = kScope == Scope::kSend || (kScope != Scope::kReceive && call.turn.sends());
  if (kHasty && call.turn.skips) return false;
  prefetch_flags(team, node);
  Worker<Team> worker(team, node, call.turn);
  worker.hasty = kHasty;
  worker.skips = !kHasty && !kAcross && call.turn.skips;
  QuickCombiner<Team, Mover, kAcross> combiner(worker, mover, call, pace);
  // A whole call that streams makes no offer.
  if (!combiner.applies() && call.turn.receives()) return kScope == Scope::kSend;
  const bool sound = !sends || combiner.send();
  if (kScope == Scope::kSend || !call.turn.receives()) return sound || !kHasty;

  const Outcome outcome = combiner.receive(sound);
  if (arrivals != nullptr) *arrivals = worker.arrivals;
  if (kAcross && outcome == Outcome::kStreams) worker.flush_link_bytes();
  if (outcome == Outcome::kStreams || (kHasty && outcome == Outcome::kFailed)) return false;
  end_quickly<kAcross>(worker, call, call.route, lingers(call), [&] {
    if (!kHasty && report_lost_rows(worker)) fill_with_nan(worker, call);
  });
  return true;
}

template <Scope kScope, class Team, class Mover>
FERRY_WORK void run_combine(Team& team, Mover& mover, const Node& node, const CombineCall& call, Pace pace) {
  constexpr bool kAcross = kScope == Scope::kAcross;
  using Stream = std::conditional_t<kAcross, CombineRelay<Team, Mover>, Combiner<Team, Mover>>;
  uint64_t arrivals = 0;
  if ((kScope != Scope::kStream &&
       run_quick_combine<kScope, false>(team, mover, node, call, pace, &arrivals)) ||
      kScope == Scope::kSend) {
    return;
  }

  Worker<Team> worker(team, node, call.turn);
  worker.arrivals = arrivals;
  const bool quick = call.route.totals->most_tokens <= call.quick_tokens;
  if (team.narrow(pace.crews) && worker.begin() &&
      prepare_to_stream<kAcross>(worker, call, quick || !call.turn.sends())) {
    Stream(worker, mover, call, pace).run();
    mover.settle();
  }
  if (!worker.leave()) return;
  if (worker.complete(kAcross || lingers(call))) {
    if (report_lost_rows(worker)) fill_with_nan(worker, call);
    if constexpr (kAcross) Stream(worker, mover, call, pace).complete();
  }
  spoil_if_failed(worker, call);
}

/// For a device that chooses at run time: calls `step` with the scope of all of the node's calls, as a
/// constant.
template <class Step>
void with_scope(const Node& node, Step step) {
  node.across() ? step(std::integral_constant<Scope, Scope::kAcross>{})
                : step(std::integral_constant<Scope, Scope::kNode>{});
}

}  // namespace ferry
