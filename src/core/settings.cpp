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
  read_choice("FERRY_GPU_DIRECT", {{"auto", Wish::kAuto}, {"on", Wish::kOn}, {"off", Wish::kOff}},
              settings.gpu_direct);
  read_choice("FERRY_LOG", {{"off", LogLevel::kOff}, {"warn", LogLevel::kWarn}, {"info", LogLevel::kInfo}},
              settings.log);
  return settings;
}

}  // namespace ferry
