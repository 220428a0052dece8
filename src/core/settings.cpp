#include "core/settings.hpp"

#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "core/text.hpp"

namespace ferry {
namespace {

std::string read_text(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Ferry never sets one.
  return value != nullptr ? value : "";
}

template <class T>
void read_choice(const char* name, std::initializer_list<std::pair<std::string_view, T>> choices,
                 T& setting) {
  const std::string value = read_text(name);
  if (value.empty()) return;
  std::string known;
  for (const auto& [word, meaning] : choices) {
    if (word == value) {
      setting = meaning;
      return;
    }
    known += concat(known.empty() ? "" : ", ", word);
  }
  reject(name, " is \"", value, "\"; unset it or use one of ", known);
}

std::string read_cache_dir() {
  if (std::string own = read_text("FERRY_CACHE_DIR"); !own.empty()) return own;
  // The XDG specification has a relative path ignored.
  if (const std::string xdg = read_text("XDG_CACHE_HOME"); xdg.starts_with('/')) return xdg + "/ferry";
  const std::string home = read_text("HOME");
  return home.empty() ? "" : home + "/.cache/ferry";
}

}  // namespace

Settings read_settings() {
  Settings settings;
  read_choice("FERRY_CPU_ISA",
              {{"avx512", CpuIsa::kAvx512}, {"avx2", CpuIsa::kAvx2}, {"portable", CpuIsa::kPortable}},
              settings.widest_isa);
  read_choice("FERRY_CUDA_WINDOW",
              {{"auto", CudaWindow::kAuto},
               {"fabric", CudaWindow::kFabric},
               {"vmm", CudaWindow::kVmm},
               {"ipc", CudaWindow::kIpc}},
              settings.cuda_window);
  settings.transport = read_text("FERRY_TRANSPORT");
  settings.nics = read_text("FERRY_NICS");
  settings.control_interface = read_text("FERRY_CONTROL_INTERFACE");
  read_choice("FERRY_GPU_DIRECT", {{"auto", Wish::kAuto}, {"on", Wish::kOn}, {"off", Wish::kOff}},
              settings.gpu_direct);
  read_choice("FERRY_JIT", {{"off", false}, {"on", true}}, settings.jit);
  settings.cache_dir = read_cache_dir();
  read_choice("FERRY_PUSH", {{"auto", Wish::kAuto}, {"on", Wish::kOn}, {"off", Wish::kOff}}, settings.push);
  read_choice("FERRY_LOG", {{"off", LogLevel::kOff}, {"warn", LogLevel::kWarn}, {"info", LogLevel::kInfo}},
              settings.log);
  return settings;
}

std::string cuda_home() {
  const std::string home = read_text("CUDA_HOME");
  return home.empty() ? "/usr/local/cuda" : home;
}

}  // namespace ferry
