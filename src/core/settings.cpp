#include "core/settings.hpp"

#include <cstdlib>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "core/text.hpp"

namespace ferry {
namespace {

template <class T>
void read_choice(const char* name, std::initializer_list<std::pair<std::string_view, T>> choices,
                 T& setting) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Ferry never sets one.
  if (value == nullptr || *value == '\0') return;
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
  return settings;
}

}  // namespace ferry
