// Planning a dispatch: counts, then lists.
//
// The host cannot allocate the output before the counts are in, and the GPU would idle while it does. So
// the lists, which are small, go into memory that the host sized by a guess, and are built during that
// time. If the guess was too low, the step stops after the counts and the host runs the lists again.
#pragma once

#include "protocol/counts.hpp"
#include "protocol/lists.hpp"

namespace ferry {

/// Returns whether the lists can be read now.
template <class Team>
FERRY_WORK bool count_and_publish(Worker<Team>& worker, const PlanCall& call, Lister<Team>& lister) {
  Chooser<Team> chooser(worker, call);
  if (!Counter<Team>(worker, call).run(chooser)) return false;
  chooser.number();
  lister.clear_outputs();
  worker.team.sync();
  // With a block each, the workers publish what they numbered themselves.
  if (!chooser.block_each() && !worker.barrier()) return false;
  return lister.publish(0) && call.route.totals->rows <= call.room;
}

template <class Team>
FERRY_WORK void run_plan(Team& team, const Node& node, const PlanCall& call) {
  Worker<Team> worker(team, node);
  Lister<Team> lister(worker, call);
  if (worker.begin() && (call.step != PlanStep::kAll || count_and_publish(worker, call, lister))) {
    lister.run();
  }
  if (worker.leave() && worker.report_failure()) lister.spoil_outputs();
}

}  // namespace ferry
