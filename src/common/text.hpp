// Helpers that build error messages and reject bad arguments.
#pragma once

#include <cstdint>
#include <functional>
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

/// Lists what `text_of` gives for each item, with commas between.
template <class Items, class TextOf = std::identity>
std::string join(const Items& items, TextOf text_of = {}) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : ", ", std::invoke(text_of, item));
  return text;
}

/// "rank 1" or "ranks 1, 4".
inline std::string name_ranks(const std::vector<int>& ranks) {
  return concat(ranks.size() == 1 ? "rank" : "ranks", ranks.empty() ? "" : " ", join(ranks));
}

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

inline void require_range(std::string_view name, std::int64_t value, std::int64_t min_value,
                          std::int64_t max_value) {
  if (value < min_value || value > max_value) {
    reject(name, " is ", value, "; use a value from ", min_value, " to ", max_value);
  }
}

inline void require_timeout(std::string_view name, double seconds) {
  constexpr double kMax = 1e9;  // Three of these still fit 64 bits of nanoseconds.
  if (!(seconds > 0 && seconds <= kMax)) {
    reject(name, " is ", seconds, "; use seconds above 0, up to ", kMax);
  }
}

}  // namespace ferry
