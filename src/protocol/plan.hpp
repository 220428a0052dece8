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

template <bool kAcross, class Team>
class Planner {
 public:
  FERRY_WORK Planner(Worker<Team>& worker, const PlanCall& call)
      : worker_(worker), call_(call), relay_(worker, call), lister_(worker, relay_, call) {}

  FERRY_WORK void run() {
    if (call_.repeats() && !reopen()) return;
    if (call_.step != PlanStep::kAll || count_and_publish(worker_, relay_, call_, lister_)) lister_.run();
  }

  /// For one worker, once all have run.
  FERRY_WORK void end() { relay_.end_step(); }

  /// Both, for a kernel that goes on to move the rows.
  FERRY_WORK bool run_and_end() {
    run();
    if (worker_.failed() || !worker_.barrier()) return false;
    if (kAcross && worker_.team.worker() == 0) end();
    return !kAcross || worker_.barrier();
  }

 private:
  using Relay = std::conditional_t<kAcross, ListRelay<Team>, NoRelay>;

  FERRY_WORK bool reopen() {
    if constexpr (kAcross) return clear_channels(worker_, call_.route, call_.signature, call_.opens);
    if (call_.opens && worker_.team.worker() == 0) worker_.greet(call_.signature);
    return true;
  }

  Worker<Team>& worker_;
  const PlanCall& call_;
  Relay relay_;
  Lister<Team, Relay> lister_;
};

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
  Planner<kAcross, Team> planner(worker, call);
  if (call.step == PlanStep::kSettle) {
    settle(worker);
  } else if (worker.begin()) {
    planner.run();
  }
  if (!worker.leave()) return;
  planner.end();
  if (worker.report_failure()) spoil_plan(worker, call);
}

}  // namespace ferry
