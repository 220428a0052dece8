// The environment variables that Ferry reads, as docs/settings.md lists them. Each new exchange reads them
// again at set-up.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace ferry {

/// The values are in ascending order of vector width.
enum class CpuIsa { kPortable, kAvx2, kAvx512 };

enum class CudaWindow { kAuto, kFabric, kVmm, kIpc };

enum class Toggle { kAuto, kOn, kOff };

/// The values are in ascending order of detail.
enum class LogLevel { kOff, kWarn, kInfo, kDebug };

struct Settings {
  CpuIsa widest_isa = CpuIsa::kAvx512;         ///< FERRY_CPU_ISA
  CudaWindow cuda_window = CudaWindow::kAuto;  ///< FERRY_CUDA_WINDOW
  std::string transport;                       ///< FERRY_TRANSPORT
  std::string nics;                            ///< FERRY_NICS
  Toggle gpu_direct = Toggle::kAuto;           ///< FERRY_GPU_DIRECT
  bool jit = false;                            ///< FERRY_JIT
  std::string cache_dir;                       ///< FERRY_CACHE_DIR, or its default
  Toggle push = Toggle::kAuto;                 ///< FERRY_PUSH
  LogLevel log = LogLevel::kWarn;              ///< FERRY_LOG
  std::string control_interface;               ///< FERRY_CONTROL_INTERFACE
  int ranks_per_node = 0;                      ///< FERRY_RANKS_PER_NODE, or 0
  double timeout_seconds = 0;                  ///< FERRY_TIMEOUT, or 0
  std::uint64_t first_epoch = 0;  ///< For tests, the number of calls that a new window counts as past.
};

/// Throws `std::invalid_argument` for a bad value. Warns once per process of each unknown `FERRY_*` name.
Settings read_settings();

struct SettingState {
  std::string name;
  std::string value;    ///< The environment's value, or else the default, which may be empty.
  bool is_set = false;  ///< Whether the environment sets it.
  std::string problem;  ///< The error that a bad value gives.
};

/// Lists every known setting, for `ferry doctor`. It neither throws nor warns.
std::vector<SettingState> setting_states();

/// Maps each `FERRY_*` name in the environment that is not a setting, and is not meant for tests or builds,
/// to the setting that is most like it.
std::map<std::string, std::string> unknown_settings();

/// Returns CUDA_HOME, or the toolkit's usual folder.
std::string cuda_home();

}  // namespace ferry
