// The steps that a device runs, from their start to the report of a failure. `kAcross` is `Node::across()`.
#pragma once

#include "protocol/plan.hpp"
#include "protocol/relay_combine.hpp"
#include "protocol/relay_dispatch.hpp"

namespace ferry {

template <bool kAcross, class Team, class Mover>
FERRY_WORK void run_dispatch(Team& team, Mover& mover, const Node& node, const DispatchCall& call,
                             Pace pace) {
  Worker<Team> worker(team, node);
  std::conditional_t<kAcross, DispatchRelay<Team, Mover>, Dispatcher<Team, Mover>> step(worker, mover, call,
                                                                                        pace);
  step.run();
  mover.drain();
  if (!worker.leave()) return;
  if (worker.complete(call.signature, kAcross)) {
    if constexpr (kAcross) step.complete();
  }
  if (!worker.report_failure()) return;
  for (const Field& field : call.fields) team.fill(field.output, 0xff, call.rows * field.bytes);
}

template <bool kAcross, class Team, class Mover>
FERRY_WORK void run_combine(Team& team, Mover& mover, const Node& node, const CombineCall& call, Pace pace) {
  Worker<Team> worker(team, node);
  std::conditional_t<kAcross, CombineRelay<Team, Mover>, Combiner<Team, Mover>> step(worker, mover, call,
                                                                                     pace);
  step.run();
  mover.settle();
  if (!worker.leave()) return;
  // The caller may overwrite rows that are read in place as soon as this call ends.
  if (worker.complete(call.signature, kAcross || call.direct_offset != Placement::kStaged)) {
    if constexpr (kAcross) step.complete();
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
