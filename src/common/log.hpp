// Writes log lines to standard error, at the levels that FERRY_LOG allows.
#pragma once

#include <cstdio>

#include "common/settings.hpp"
#include "common/text.hpp"

namespace ferry {

/// Pass this as the rank for a line that concerns no single rank.
inline constexpr int kWholeProcess = -1;

template <class... Parts>
void log(const Settings& settings, LogLevel level, int rank, const Parts&... parts) {
  if (level > settings.log) return;
  const std::string who = rank == kWholeProcess ? "" : concat("rank ", rank, ": ");
  // A single write keeps the lines of several ranks from mixing.
  std::fputs(concat("ferry: ", who, level == LogLevel::kWarn ? "warning: " : "", parts..., '\n').c_str(),
             stderr);
}

}  // namespace ferry
