// Helpers that take text apart, build error messages and reject bad arguments.
#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <functional>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace ferry {

/// It is cold, so that the compiler moves the code of every error out of the way of the calls that succeed.
template <class... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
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

inline std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return lower;
}

/// Returns the parts between separators, including empty ones, without the spaces around them.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    parts.push_back(trim(text.substr(start, end - start)));
    start = end + 1;
  }
  return parts;
}

/// Returns nothing unless the whole text is a number that fits.
inline std::optional<int> parse_integer(std::string_view text, int base = 10) {
  int number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number, base);
  return error == std::errc{} && stop == end ? std::optional(number) : std::nullopt;
}

/// "rank 1" or "ranks 1, 4".
inline std::string name_ranks(const std::vector<int>& ranks) {
  return concat(ranks.size() == 1 ? "rank" : "ranks", ranks.empty() ? "" : " ", join(ranks));
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void reject(const Parts&... parts) {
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
