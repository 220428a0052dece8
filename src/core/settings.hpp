// The environment variables that Ferry reads. Each new exchange reads them again.
#pragma once

#include <cstdint>
#include <string>

namespace ferry {

/// In ascending order of width.
enum class CpuIsa { kPortable, kAvx2, kAvx512 };

enum class CudaWindow { kAuto, kFabric, kVmm, kIpc };

enum class Wish { kAuto, kOn, kOff };

/// In ascending order of detail.
enum class LogLevel { kOff, kWarn, kInfo };

struct Settings {
  CpuIsa widest_isa = CpuIsa::kAvx512;         ///< FERRY_CPU_ISA
  CudaWindow cuda_window = CudaWindow::kAuto;  ///< FERRY_CUDA_WINDOW
  std::string transport;                       ///< FERRY_TRANSPORT
  std::string nics;                            ///< FERRY_NICS
  Wish gpu_direct = Wish::kAuto;               ///< FERRY_GPU_DIRECT
  bool jit = false;                            ///< FERRY_JIT
  std::string cache_dir;                       ///< FERRY_CACHE_DIR, or its default
  Wish push = Wish::kAuto;                     ///< FERRY_PUSH
  LogLevel log = LogLevel::kWarn;              ///< FERRY_LOG
  std::string control_interface;               ///< FERRY_CONTROL_INTERFACE
  std::uint64_t first_epoch = 0;               ///< For tests: the calls that a new window counts as past.
};

Settings read_settings();

/// CUDA_HOME, or its usual place.
std::string cuda_home();

}  // namespace ferry
