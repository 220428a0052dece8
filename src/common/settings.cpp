#include "common/settings.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <set>
#include <string_view>

#include "common/log.hpp"
#include "common/text.hpp"
#include "ferry/exchange.hpp"

namespace ferry {
namespace {

std::string read_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): only set-up gets here.
  return std::string(trim(value != nullptr ? value : ""));
}

// Each form parses and shows one kind of value. `parse` never gets empty text.

struct TextForm {
  static std::string parse(const char* /*name*/, const std::string& text) { return text; }
  static std::string show(const std::string& value) { return value; }
};

struct RanksForm {
  static int parse(const char* name, const std::string& text) {
    const int ranks = parse_integer(text).value_or(0);
    if (ranks < 1) reject(name, " is \"", text, "\"; unset it, or use a number of ranks");
    return ranks;
  }
  static std::string show(int ranks) { return ranks > 0 ? std::to_string(ranks) : ""; }
};

struct MarkForm {
  int max_value;

  /// Returns -1 for anything but a number in range. As in NCCL, it may be hexadecimal.
  int read(const std::string& text) const {
    const bool hex = lower_case(text).starts_with("0x");
    const int value = parse_integer(text.substr(hex ? 2 : 0), hex ? 16 : 10).value_or(-1);
    return value >= 0 && value <= max_value ? value : -1;
  }
  int parse(const char* name, const std::string& text) const {
    if (read(text) < 0) reject(name, " is \"", text, "\"; unset it, or use a number from 0 to ", max_value);
    return read(text);
  }
  static std::string show(int value) { return value >= 0 ? std::to_string(value) : ""; }
};

constexpr MarkForm kTrafficClassForm{255};
constexpr MarkForm kServiceLevelForm{15};

struct SecondsForm {
  static double parse(const char* name, const std::string& text) {
    std::istringstream input(lower_case(text));
    input.imbue(std::locale::classic());
    double seconds = 0;
    std::string unit;
    std::string rest;
    const bool is_number = static_cast<bool>(input >> seconds);
    input >> unit >> rest;
    if (!is_number || !(unit.empty() || unit == "s") || !rest.empty()) {
      reject(name, " is \"", text, "\"; unset it, or use a number of seconds, such as 60");
    }
    require_timeout(name, seconds);
    return seconds;
  }
  static std::string show(double seconds) { return seconds > 0 ? concat(seconds) : ""; }
};

template <class T>
struct WordForm {
  std::vector<std::string_view> words;  ///< These are in the order of the values of `T`.
  std::string_view word_for_true = "on";
  std::map<std::string, std::string> other_words{};  ///< What other programs call the values.

  T parse(const char* name, const std::string& text) const {
    std::string word = lower_case(text);
    if (word == "1" || word == "true" || word == "yes" || word == "on") word = word_for_true;
    if (word == "0" || word == "false" || word == "no") word = "off";
    if (const auto other = other_words.find(word); other != other_words.end()) word = other->second;
    const auto found = std::ranges::find(words, word);
    if (found != words.end()) return static_cast<T>(found - words.begin());
    reject(name, " is \"", text, "\"; unset it or use one of ", join(words));
  }
  std::string show(T value) const { return std::string(words[static_cast<size_t>(value)]); }
};

struct MicrosecondsForm {
  static int64_t parse(const char* name, const std::string& text) {
    double microseconds = -1;
    const char* end = text.data() + text.size();
    if (std::from_chars(text.data(), end, microseconds).ptr != end ||
        !(microseconds >= 0 && microseconds <= 1000)) {
      reject(name, " is \"", text, "\"; unset it, or use a number of microseconds from 0 to 1000");
    }
    return std::llround(microseconds * 1000);
  }
  static std::string show(int64_t ns) { return ns > 0 ? concat(static_cast<double>(ns) / 1000) : ""; }
};

/// The only list of the settings. It calls `visit(name, member, form)` for each.
template <class Visit>
void for_each_setting(Settings& settings, Visit visit) {
  const WordForm<Toggle> toggle{{"auto", "on", "off"}};
  const WordForm<LogLevel> level{
      {"off", "warn", "info", "debug"}, "info", {{"error", "off"}, {"warning", "warn"}, {"trace", "debug"}}};
  visit("FERRY_LOG", settings.log, level);
  visit("FERRY_TIMEOUT", settings.timeout_seconds, SecondsForm{});
  visit("FERRY_RANKS_PER_NODE", settings.ranks_per_node, RanksForm{});
  visit("FERRY_CUDA_WINDOW", settings.cuda_window,
        WordForm<CudaWindow>{{std::begin(kCudaWindowWords), std::end(kCudaWindowWords)}});
  visit("FERRY_PUSH", settings.push, toggle);
  visit("FERRY_LOCAL_PASS", settings.local_pass, toggle);
  visit("FERRY_OVERLAP_PASSES", settings.overlap_passes, toggle);
  visit("FERRY_TRANSPORT", settings.transport, TextForm{});
  visit("FERRY_NICS", settings.nics, TextForm{});
  visit("FERRY_TRAFFIC_CLASS", settings.traffic_marks.traffic_class, kTrafficClassForm);
  visit("FERRY_SERVICE_LEVEL", settings.traffic_marks.service_level, kServiceLevelForm);
  visit("FERRY_GPU_DIRECT", settings.gpu_direct, toggle);
  visit("FERRY_CONTROL_INTERFACE", settings.control_interface, TextForm{});
  visit("FERRY_JIT", settings.jit, WordForm<bool>{{"off", "on"}});
  visit("FERRY_LINK_DELAY", settings.link_delay_ns, MicrosecondsForm{});
  visit("FERRY_CACHE_DIR", settings.cache_dir, TextForm{});
  visit("FERRY_CPU_ISA", settings.widest_isa, WordForm<CpuIsa>{{"portable", "avx2", "avx512"}});
  visit("FERRY_VLLM", settings.vllm, WordForm<bool>{{"off", "on"}});
  visit("FERRY_SGLANG", settings.sglang, WordForm<bool>{{"off", "on"}});
}

Settings default_settings() {
  Settings settings;
  // Other libraries' variables are never an error here, because those libraries may take more than Ferry
  // does.
  settings.rdma_list = read_text("NCCL_IB_HCA");
  settings.interface_list = read_text("NCCL_SOCKET_IFNAME");
  if (const std::string gloo = read_text("GLOO_SOCKET_IFNAME");
      settings.interface_list.empty() && !gloo.empty()) {
    settings.interface_list = '=' + gloo;
  }
  settings.traffic_marks = {kTrafficClassForm.read(read_text("NCCL_IB_TC")),
                            kServiceLevelForm.read(read_text("NCCL_IB_SL"))};
  // The XDG specification says to ignore a relative path.
  if (const std::string xdg = read_text("XDG_CACHE_HOME"); xdg.starts_with('/')) {
    settings.cache_dir = xdg + "/ferry";
  } else if (const std::string home = read_text("HOME"); !home.empty()) {
    settings.cache_dir = home + "/.cache/ferry";
  }
  return settings;
}

/// These build options look as if they chose the transport at run time.
bool is_plugin_option(std::string_view name) {
  return name == "FERRY_LIBFABRIC" || name == "FERRY_NIXL" || name == "FERRY_NVSHMEM" || name == "FERRY_GIN";
}

/// Scripts often export a build's options under their own names, some with a suffix such as `_ROOT`.
bool is_for_tests_or_builds(std::string_view name) {
  constexpr std::array<std::string_view, 12> kStems{"TEST",      "TESTS",  "BUILD",    "CI",
                                                    "FUZZ",      "PYTHON", "SANITIZE", "WERROR",
                                                    "LIBFABRIC", "NIXL",   "NVSHMEM",  "GIN"};
  if (is_plugin_option(name)) return false;
  const std::string_view rest = name.substr(name.find('_') + 1);
  return rest == "CUDA" || std::ranges::find(kStems, rest.substr(0, rest.find('_'))) != kStems.end();
}

/// The fewest characters to insert, drop or replace, ignoring the case of `typed`.
int edit_distance(std::string_view typed, std::string_view known) {
  std::vector<int> row(known.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : typed) {
    int diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const int replaced =
          diagonal + (std::toupper(static_cast<unsigned char>(character)) == known[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

/// A name with a word too many or too few, such as FERRY_LOG_LEVEL, counts as nearer than its edit distance
/// says.
std::string nearest_setting(std::string_view name, const std::vector<SettingState>& known) {
  if (is_plugin_option(name)) return "FERRY_TRANSPORT";
  const auto distance = [&](const SettingState& setting) {
    const bool extends = name.starts_with(setting.name) || setting.name.starts_with(name);
    return std::pair(!extends, edit_distance(name, setting.name));
  };
  return std::ranges::min(known, {}, distance).name;
}

void warn_of_unknown_settings(const Settings& settings) {
  static std::mutex mutex;
  static std::set<std::string> told;
  if (settings.log < LogLevel::kWarn) return;
  for (const auto& [name, nearest] : unknown_settings()) {
    const std::scoped_lock lock(mutex);
    if (!told.insert(name).second) continue;
    log(settings, LogLevel::kWarn, kWholeProcess, name,
        " is not a setting, and has no effect; the nearest is ", nearest);
  }
}

}  // namespace

Settings read_settings() {
  Settings settings = default_settings();
  for_each_setting(settings, [](const char* name, auto& member, const auto& form) {
    if (const std::string text = read_text(name); !text.empty()) member = form.parse(name, text);
  });
  warn_of_unknown_settings(settings);
  return settings;
}

Settings valid_settings() {
  Settings settings = default_settings();
  for_each_setting(settings, [](const char* name, auto& member, const auto& form) {
    try {
      if (const std::string text = read_text(name); !text.empty()) member = form.parse(name, text);
    } catch (const std::invalid_argument&) {
      return;  // `setting_states` reports it.
    }
  });
  return settings;
}

std::vector<SettingState> setting_states() {
  Settings defaults = default_settings();
  std::vector<SettingState> states;
  for_each_setting(defaults, [&](const char* name, const auto& member, const auto& form) {
    const std::string text = read_text(name);
    SettingState state{name, text.empty() ? form.show(member) : text, !text.empty(), ""};
    try {
      if (state.is_set) form.parse(name, text);
    } catch (const std::invalid_argument& error) {
      state.problem = error.what();
    }
    states.push_back(std::move(state));
  });
  return states;
}

std::map<std::string, std::string> unknown_settings() {
  const std::vector<SettingState> known = setting_states();
  std::map<std::string, std::string> unknown;
  for (char* const* entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    const std::string_view name = variable.substr(0, variable.find('='));
    if (!name.starts_with("FERRY_") || is_for_tests_or_builds(name) ||
        std::ranges::find(known, name, &SettingState::name) != known.end()) {
      continue;
    }
    unknown.emplace(name, nearest_setting(name, known));
  }
  return unknown;
}

double default_timeout(double otherwise) {
  try {
    const std::string text = read_text("FERRY_TIMEOUT");
    return text.empty() ? otherwise : SecondsForm::parse("FERRY_TIMEOUT", text);
  } catch (const std::invalid_argument&) {
    return otherwise;  // `read_settings` reports the bad value, on all ranks together.
  }
}

std::string cuda_home() {
  const std::string home = read_text("CUDA_HOME");
  return home.empty() ? "/usr/local/cuda" : home;
}

}  // namespace ferry
