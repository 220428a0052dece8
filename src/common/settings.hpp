// The environment variables that Ferry reads, as docs/settings.md lists them. Each new exchange reads them
// again.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ferry {

/// In ascending order of width.
enum class CpuIsa { kPortable, kAvx2, kAvx512 };

enum class CudaWindow { kAuto, kFabric, kVmm, kIpc };

enum class Toggle { kAuto, kOn, kOff };

/// In ascending order of detail.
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
  std::uint64_t first_epoch = 0;               ///< For tests: the calls that a new window counts as past.
};

/// Throws `std::invalid_argument` for a bad value. Warns of each unknown `FERRY_*` name, once a process.
Settings read_settings();

struct SettingState {
  std::string name;
  std::string value;    ///< In force: the environment's, or else the default, which may be empty.
  bool is_set = false;  ///< In the environment.
  std::string problem;  ///< The error that a bad value gives.
};

/// Every known setting. It neither throws nor warns.
std::vector<SettingState> setting_states();

/// A `FERRY_*` name in the environment that is no setting, and is not for tests or builds.
struct UnknownSetting {
  std::string name;
  std::string nearest;  ///< Among the known names.
};
std::vector<UnknownSetting> unknown_settings();

/// CUDA_HOME, or its usual place.
std::string cuda_home();

}  // namespace ferry
