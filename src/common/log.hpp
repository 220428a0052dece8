// Lines on standard error, as FERRY_LOG allows.
#pragma once

#include <cstdio>

#include "common/settings.hpp"
#include "common/text.hpp"

namespace ferry {

/// In place of a rank.
inline constexpr int kWholeProcess = -1;

template <class... Parts>
void log(const Settings& settings, LogLevel level, int rank, const Parts&... parts) {
  if (level > settings.log) return;
  const std::string who = rank == kWholeProcess ? "" : concat("rank ", rank, ": ");
  // One write, so that the lines of several ranks do not mix.
  std::fputs(concat("ferry: ", who, level == LogLevel::kWarn ? "warning: " : "", parts..., '\n').c_str(),
             stderr);
}

}  // namespace ferry
