// The host's side of a `Report`.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/calls.hpp"

namespace ferry {

/// In any thread. The first stands: returns whether that is this one.
inline bool raise_abort(Report& report, uint64_t abort_word) {
  uint64_t none = 0;
  return std::atomic_ref(report.abort_word).compare_exchange_strong(none, abort_word);
}

/// If it is the one that stands.
inline void clear_abort(Report& report, uint64_t abort_word) {
  std::atomic_ref(report.abort_word).compare_exchange_strong(abort_word, 0);
}

/// Once there is an error word. -1 if nobody is suspected.
inline int first_suspect(const Report& report) {
  const bool* found = std::find(report.suspects, report.suspects + kMaxRanks, true);
  return found < report.suspects + kMaxRanks ? static_cast<int>(found - report.suspects) : -1;
}

}  // namespace ferry
