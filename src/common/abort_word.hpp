// The host's side of a `Report`: it sets the abort word to end the kernels' waits, reads the suspects, and
// names silent ranks.
#pragma once

#include <algorithm>
#include <atomic>
#include <bitset>

#include "common/calls.hpp"

namespace ferry {

/// Any thread may call it. Only the first abort word is kept: returns whether that is this one.
inline bool raise_abort(Report& report, uint64_t abort_word) {
  uint64_t none = 0;
  return std::atomic_ref(report.abort_word).compare_exchange_strong(none, abort_word);
}

/// Clears the abort word, unless it holds another value.
inline void clear_abort(Report& report, uint64_t abort_word) {
  std::atomic_ref(report.abort_word).compare_exchange_strong(abort_word, 0);
}

/// Valid once there is an error word. Returns -1 if no rank is suspected.
inline int first_suspect(const Report& report) {
  const bool* found = std::find(report.suspects, report.suspects + kMaxRanks, true);
  return found < report.suspects + kMaxRanks ? static_cast<int>(found - report.suspects) : -1;
}

inline void mark_silent(Report& report, int rank) {
  std::atomic_ref(report.silent[rank / 32]).fetch_or(uint64_t{1} << rank % 32);
}

/// `ranks` is the size of the group.
inline std::bitset<kMaxRanks> silent_ranks(Report& report, int ranks) {
  std::bitset<kMaxRanks> silent;
  for (int first = 0; first < ranks; first += 32) {
    const uint64_t bits = std::atomic_ref(report.silent[first / 32]).load();
    if (bits != 0) silent |= std::bitset<kMaxRanks>(bits) << first;
  }
  return silent;
}

}  // namespace ferry
