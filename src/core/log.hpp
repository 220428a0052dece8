// Lines on standard error, as FERRY_LOG allows.
#pragma once

#include <cstdio>

#include "core/settings.hpp"
#include "core/text.hpp"

namespace ferry {

template <class... Parts>
void log(const Settings& settings, LogLevel level, int rank, const Parts&... parts) {
  if (level > settings.log) return;
  // One write, so that the lines of several ranks do not mix.
  std::fputs(
      concat("ferry: rank ", rank, level == LogLevel::kWarn ? ": warning: " : ": ", parts..., '\n').c_str(),
      stderr);
}

}  // namespace ferry
