// The host's side of a `Report`.
#pragma once

#include <algorithm>
#include <atomic>

#include "common/calls.hpp"

namespace ferry {

/// In any thread. The first stands: returns whether that is this one.
inline bool raise_alarm(Report& report, uint64_t alarm) {
  uint64_t none = 0;
  return std::atomic_ref(report.alarm).compare_exchange_strong(none, alarm);
}

/// If it is the one that stands.
inline void lower_alarm(Report& report, uint64_t alarm) {
  std::atomic_ref(report.alarm).compare_exchange_strong(alarm, 0);
}

/// Once there is a notice. -1 if nobody is accused.
inline int first_accused(const Report& report) {
  const bool* found = std::find(report.accused, report.accused + kMaxRanks, true);
  return found < report.accused + kMaxRanks ? static_cast<int>(found - report.accused) : -1;
}

}  // namespace ferry
