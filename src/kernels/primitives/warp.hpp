// The protocol is written once, for workers made of lanes that run in step: a warp of 32 on a GPU, a
// thread of 1 on a CPU. A device supplies them as a `Team`:
//
//   kLanes, lane(), worker(), workers()
//   crew(), crews(), mate(), mates()                          a crew of workers is a GPU's block
//   rally(bit), scratch()                                     its barrier, true if all bits are; its memory
//   narrow(crews)                                             makes only those workers; true in them
//   sync(), ballot(bit), shuffle(value, lane), match(key)     collective, as in a CUDA warp
//   release(), then signal(flag, value)                       release() is collective, at system scope
//   observe(flag), then acquire()                             acquire() is collective, at system scope
//   load(record), store(to, record)                           8 or 16 aligned bytes at once
//   add(word, n), set_bits(word, bits)                        atomic among this rank's workers
//   arrive(counter)                                           add(counter, 1), acquiring and releasing
//   swap(word, value)                                         atomic, with no ordering
//   claim(word)                                               sets it to 1; true if it was 0
//   wake_peers()                                              of any that sleep on the signals so far
//   now_ns(), idle(polls), kPollsPerCheck                     for waiting
//   fill(to, byte, bytes), copy(to, from, bytes)              collective; a copy is aligned to 16
//   prefetch(memory, bytes), prefetch_line(memory)            hints; the first is collective
//
// and the movers as objects of its own. This file builds the rest from those.
#pragma once

#include "common/portable.hpp"

namespace ferry {

/// Calls `visit(i)` for each `i < count`, in lane `i % kLanes`. All lanes go round equally often: after a
/// loop that they leave at different times and that touches a flag, nvcc stops assuming that a warp runs
/// in step, and the movers' inner loops grow by half.
template <class Team, class Visit>
FERRY_WORK void for_each(Team& team, int32_t count, Visit visit) {
  FERRY_ROLLED
  for (int32_t base = 0; base < count; base += Team::kLanes) {
    if (base + team.lane() < count) visit(base + team.lane());
  }
}

/// Likewise, over all lanes of a crew.
template <class Team, class Visit>
FERRY_WORK void for_each_in_crew(Team& team, int32_t count, Visit visit) {
  FERRY_ROLLED
  for (int32_t base = team.mate() * Team::kLanes; base < count; base += team.mates() * Team::kLanes) {
    if (base + team.lane() < count) visit(base + team.lane());
  }
}

template <class T>
struct Scanned {
  T before;  ///< The sum over the lower lanes.
  T total;
};

template <class Team, class T>
FERRY_WORK Scanned<T> scan(Team& team, T value) {
  T sum = value;
  for (int step = 1; step < Team::kLanes; step *= 2) {
    const T lower = team.shuffle(sum, greater(team.lane() - step, 0));
    if (team.lane() >= step) sum += lower;
  }
  return {sum - value, team.shuffle(sum, Team::kLanes - 1)};
}

template <class Team, class T>
FERRY_WORK T total(Team& team, T value) {
  for (int step = 1; step < Team::kLanes; step *= 2) value += team.shuffle(value, team.lane() ^ step);
  return value;
}

template <class Team, class T>
FERRY_WORK T maximum(Team& team, T value) {
  for (int step = 1; step < Team::kLanes; step *= 2) {
    value = greater(value, team.shuffle(value, team.lane() ^ step));
  }
  return value;
}

/// Calls `visit(i, before)` for each `i < count`, where `before` sums `value_of` over the lower `i`.
/// Returns the sum of all.
template <class Team, class ValueOf, class Visit>
FERRY_WORK auto scan_range(Team& team, int32_t count, ValueOf value_of, Visit visit) {
  decltype(value_of(0)) carry = 0;
  for (int32_t base = 0; base < count; base += Team::kLanes) {
    const int32_t i = base + team.lane();
    const auto sums = scan(team, i < count ? value_of(i) : 0);
    if (i < count) visit(i, carry + sums.before);
    carry += sums.total;
  }
  return carry;
}

/// Calls `visit(offset, bytes)` for this worker's share of an array that all workers go through together.
template <class Team, class Visit>
FERRY_WORK void for_share(Team& team, int64_t bytes, Visit visit) {
  const int64_t share = round_up(ceil_div<int64_t>(bytes, team.workers()), 512);
  const int64_t begin = team.worker() * share;
  if (begin < bytes) visit(begin, lesser(share, bytes - begin));
}

template <class Team>
FERRY_WORK void fill_share(Team& team, void* array, uint8_t byte, int64_t bytes) {
  for_share(team, bytes, [&](int64_t offset, int64_t share) {
    team.fill(static_cast<std::byte*>(array) + offset, byte, share);
  });
}

/// Counts `expected` arrivals. True for the last, which sees what all others did, and resets the counter.
template <class Team>
FERRY_WORK bool arrives_last(Team& team, uint64_t* counter, int32_t expected) {
  team.sync();
  const uint64_t before = team.lane() == 0 ? team.arrive(counter) : 0;
  team.sync();
  if (team.shuffle(before, 0) + 1 != static_cast<uint64_t>(expected)) return false;
  if (team.lane() == 0) *counter = 0;
  return true;
}

}  // namespace ferry
