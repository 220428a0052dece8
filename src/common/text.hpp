// Helpers that build error messages and reject bad arguments.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ferry {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

/// "rank 1" or "ranks 1, 4".
inline std::string name_ranks(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (size_t i = 0; i < ranks.size(); ++i) text += concat(i == 0 ? " " : ", ", ranks[i]);
  return text;
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

inline void require_range(std::string_view name, std::int64_t value, std::int64_t min_value,
                          std::int64_t max_value) {
  if (value < min_value || value > max_value)
    reject(name, " is ", value, "; use a value from ", min_value, " to ", max_value);
}

inline void require_timeout(std::string_view name, double seconds) {
  constexpr double kMax = 1e9;  // Three of these still fit 64 bits of nanoseconds.
  if (!(seconds > 0 && seconds <= kMax)) {
    reject(name, " is ", seconds, "; use seconds above 0, up to ", kMax);
  }
}

}  // namespace ferry
