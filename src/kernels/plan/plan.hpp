// Planning a dispatch: counts, then lists.
//
// The host cannot allocate the output before the counts are in, and the GPU would idle while it does. So
// the lists, which are small, go into memory that the host sized by a guess, and are built during that
// time. If the guess was too low, the step stops after the counts and the host runs the lists again.
#pragma once

#include <type_traits>

#include "kernels/plan/counts.hpp"
#include "kernels/plan/tasks.hpp"
#include "kernels/internode/plan.hpp"

namespace ferry {

/// Returns whether the lists can be read now.
template <class Team, class Relay>
FERRY_WORK bool count_and_publish(Worker<Team>& worker, Relay& relay, const PlanCall& call,
                                  Lister<Team, Relay>& lister) {
  Chooser<Team, Relay::kAcross> chooser(worker, call);
  Counter<Team, Relay> counter(worker, relay, call);
  if (!counter.send(chooser)) return false;
  if constexpr (!Relay::kAcross) {
    if (counter.speaker() && !counter.lay_out()) return false;
  }
  chooser.number();
  lister.clear_outputs();
  worker.team.sync();
  // With a block each, the workers publish what they numbered themselves.
  if (!chooser.block_each() && !worker.barrier()) return false;
  if (!lister.publish(0)) return false;
  // The strangers' counts come with their first lists, which spares a trip over the network.
  if constexpr (Relay::kAcross) {
    if (counter.speaker() && !(lister.await_published(0) && counter.lay_out())) return false;
    if (!worker.barrier()) return false;
  }
  return call.route.totals->rows <= call.room;
}

/// Opens a repeated dispatch that streams.
template <bool kAcross, class Team>
FERRY_WORK bool reopen(Worker<Team>& worker, const PlanCall& call) {
  if constexpr (kAcross) return clear_channels(worker, call);
  if (call.opens && worker.team.worker() == 0) worker.greet(signature_of(worker, call));
  return true;
}

template <bool kAcross, class Team>
using RelayFor = std::conditional_t<kAcross, ListRelay<Team>, NoRelay>;

template <bool kAcross, class Team>
FERRY_WORK void plan(Worker<Team>& worker, const PlanCall& call) {
  RelayFor<kAcross, Team> relay(worker, call);
  Lister<Team, RelayFor<kAcross, Team>> lister(worker, relay, call);
  if (call.repeats() && !reopen<kAcross>(worker, call)) return;
  if (call.step != PlanStep::kAll || count_and_publish(worker, relay, call, lister)) lister.run();
}

/// For a step that goes on to move the rows.
template <bool kAcross, class Team>
FERRY_WORK bool plan_within(Worker<Team>& worker, const PlanCall& call) {
  plan<kAcross>(worker, call);
  if (worker.failed() || !worker.barrier()) return false;
  if (worker.team.worker() == 0) RelayFor<kAcross, Team>(worker, call).end_step();
  return !kAcross || worker.barrier();
}

template <class Team>
FERRY_WORK void settle(Worker<Team>& worker) {
  const Control& own = worker.control(worker.node.rank);
  if (worker.team.worker() != 0) return;
  for (int32_t slot = 0; slot < kSlots; ++slot) {
    if (!worker.await_done(slot, worker.team.observe(own.done[slot] + worker.node.rank))) return;
  }
}

template <bool kAcross, class Team>
FERRY_WORK void run_plan(Team& team, const Node& node, const PlanCall& call) {
  Worker<Team> worker(team, node, call.turn);
  if (call.step == PlanStep::kSettle) {
    settle(worker);
  } else if (worker.begin()) {
    plan<kAcross>(worker, call);
  }
  if (!worker.leave()) return;
  RelayFor<kAcross, Team>(worker, call).end_step();
  if (worker.report_failure()) spoil_plan(worker, call);
}

}  // namespace ferry
