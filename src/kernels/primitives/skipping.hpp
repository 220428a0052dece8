// How the quick calls of one node go on without a silent rank, where no host can regroup: in a graph.
//
// The rank that times out tells all ranks to skip the silent one, and that one to skip them all. A skipped
// rank is neither waited for nor written to, sends no tokens, and adds nothing to a sum. This lasts until the
// ranks regroup. Every function takes a `Worker`, and is collective.
#pragma once

#include "common/calls.hpp"
#include "kernels/primitives/warp.hpp"

namespace ferry {

/// Whether a rank is silent because it has itself been waiting for another. It then gets a second timeout.
template <class Worker>
FERRY_WORK bool held_up(Worker& worker, int32_t rank) {
  const uint64_t epoch = worker.team.observe(worker.control(worker.node.rank).held_up + rank);
  return epoch != 0 && epoch + 2 * kSlots >= worker.epoch;
}

template <class Worker>
FERRY_WORK void say_held_up(Worker& worker) {
  worker.for_each_present([&](int32_t rank) {
    worker.team.signal(worker.control(rank).held_up + worker.node.rank, worker.epoch);
  });
}

template <class Worker, class Silent>
FERRY_WORK void skip_ranks(Worker& worker, Silent silent) {
  auto& team = worker.team;
  FERRY_ROLLED
  for (int32_t rank = 0; rank < worker.node.ranks; ++rank) {
    if (!worker.any_rank([&](int32_t each) { return each == rank && silent(rank); })) continue;
    for_each(team, worker.node.ranks, [&](int32_t other) {
      if (worker.absent(other)) return;
      team.signal(worker.control(other).to_skip + rank, 1);
      team.signal(worker.control(rank).to_skip + other, 1);
      team.signal(&worker.control(other).any_to_skip, 1);
    });
  }
  team.wake_peers();
  // A rank that has only just come may have missed this, and still write rows. No slot is used again before
  // this rank has finished the call, so it gives those writes the time to land.
  constexpr int64_t kSettleNs = 100'000'000;
  for (const int64_t start = team.now_ns(); team.ballot(team.now_ns() - start < kSettleNs) != 0;) {
    team.idle(~0U);
  }
}

/// For a call that cannot skip ranks: returns false, and fails, if it would have to.
template <class Worker>
FERRY_WORK bool none_to_skip(Worker& worker) {
  const uint64_t* marks = worker.control(worker.node.rank).to_skip;
  // A rank that the others skip has marks for them all, but is alone at fault.
  const auto marked = [&](int32_t rank) {
    const bool own = worker.team.observe(marks + worker.node.rank) != 0;
    return own ? rank == worker.node.rank : worker.team.observe(marks + rank) != 0;
  };
  return !worker.any_rank(marked) || worker.fail(Failure::kSkipped, marked);
}

/// For the last worker: fails the call if the others began to skip this rank while it was reading their rows.
template <class Worker>
FERRY_WORK void fail_if_overtaken(Worker& worker) {
  const int32_t me = worker.node.rank;
  const uint64_t* own_mark = worker.control(me).to_skip + me;
  const auto was_read = [&](int32_t rank) {
    return rank != me && !worker.absent(rank) && !worker.skipped(rank);
  };
  if (worker.team.ballot(worker.team.observe(own_mark) != 0) != 0 && worker.any_rank(was_read)) {
    worker.fail_with(Failure::kSkipped, me);
  }
}

/// For the first worker, once each rank has greeted or is to be skipped. It decides for all workers, since a
/// greeting or an order to skip could come between their looks.
template <class Worker>
FERRY_WORK void decide_skips(Worker& worker) {
  auto& team = worker.team;
  for_each(team, worker.node.ranks, [&](int32_t rank) {
    if (!worker.to_skip(rank)) return;
    team.signal(worker.state.skipped + rank, 1);
    worker.node.skipped[rank] = true;
  });
  team.release();
  if (team.lane() == 0) team.signal(&worker.state.decided, worker.epoch);
  team.wake_peers();
}

}  // namespace ferry
