// Planning a dispatch: counts, then lists.
//
// The host cannot allocate the output before the counts are in, and the GPU would idle while it does. So
// the lists, which are small, go into memory that the host sized by a guess, and are built during that
// time. If the guess was too low, the step stops after the counts and the host runs the lists again.
#pragma once

#include <type_traits>

#include "protocol/counts.hpp"
#include "protocol/lists.hpp"
#include "protocol/relay_lists.hpp"

namespace ferry {

/// Returns whether the lists can be read now.
template <class Team, class Relay>
FERRY_WORK bool count_and_publish(Worker<Team>& worker, Relay& relay, const PlanCall& call,
                                  Lister<Team, Relay>& lister) {
  Chooser<Team, Relay::kAcross> chooser(worker, call);
  Counter<Team, Relay> counter(worker, relay, call);
  if (!counter.send(chooser)) return false;
  if constexpr (!Relay::kAcross) {
    if (counter.speaker() && !(worker.meet(call.signature) && counter.lay_out())) return false;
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

template <bool kAcross, class Team>
FERRY_WORK void run_plan(Team& team, const Node& node, const PlanCall& call) {
  using Relay = std::conditional_t<kAcross, ListRelay<Team>, NoRelay>;
  Worker<Team> worker(team, node);
  Relay relay(worker, call);
  Lister<Team, Relay> lister(worker, relay, call);
  if (worker.begin() && (call.step != PlanStep::kAll || count_and_publish(worker, relay, call, lister))) {
    lister.run();
  }
  if (!worker.leave()) return;
  relay.end_step();
  if (worker.report_failure()) lister.spoil_outputs();
}

}  // namespace ferry
