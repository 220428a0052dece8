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
inline constexpr const char* kCudaWindowWords[] = {"auto", "fabric", "vmm", "ipc"};

enum class Toggle { kAuto, kOn, kOff };

/// The values are in ascending order of detail.
enum class LogLevel { kOff, kWarn, kInfo, kDebug };

/// What RDMA packets tell the switches about their priority. A value of -1 leaves the network's default.
struct TrafficMarks {
  int traffic_class = -1;  ///< FERRY_TRAFFIC_CLASS, or else NCCL_IB_TC
  int service_level = -1;  ///< FERRY_SERVICE_LEVEL, or else NCCL_IB_SL

  bool any() const { return traffic_class >= 0 || service_level >= 0; }
};

struct Settings {
  CpuIsa widest_isa = CpuIsa::kAvx512;         ///< FERRY_CPU_ISA
  CudaWindow cuda_window = CudaWindow::kAuto;  ///< FERRY_CUDA_WINDOW
  std::string transport;                       ///< FERRY_TRANSPORT
  std::string nics;                            ///< FERRY_NICS
  std::string rdma_list;                       ///< NCCL_IB_HCA
  std::string interface_list;  ///< NCCL_SOCKET_IFNAME, or else GLOO_SOCKET_IFNAME in the same syntax
  TrafficMarks traffic_marks;
  Toggle gpu_direct = Toggle::kAuto;      ///< FERRY_GPU_DIRECT
  bool jit = false;                       ///< FERRY_JIT
  std::int64_t link_delay_ns = 0;         ///< FERRY_LINK_DELAY
  std::string cache_dir;                  ///< FERRY_CACHE_DIR, or its default
  Toggle push = Toggle::kAuto;            ///< FERRY_PUSH
  Toggle local_pass = Toggle::kAuto;      ///< FERRY_LOCAL_PASS
  Toggle overlap_passes = Toggle::kAuto;  ///< FERRY_OVERLAP_PASSES
  LogLevel log = LogLevel::kWarn;         ///< FERRY_LOG
  std::string control_interface;          ///< FERRY_CONTROL_INTERFACE
  int ranks_per_node = 0;                 ///< FERRY_RANKS_PER_NODE, or 0
  double timeout_seconds = 0;             ///< FERRY_TIMEOUT, or 0
  bool vllm = false;              ///< FERRY_VLLM. Python acts on these two, and the doctor shows them.
  bool sglang = false;            ///< FERRY_SGLANG
  std::uint64_t first_epoch = 0;  ///< For tests, the number of calls that a new window counts as past.
};

/// Throws `std::invalid_argument` for a bad value. Warns once per process of each unknown `FERRY_*` name.
Settings read_settings();

/// For `ferry doctor`: a bad value counts as unset, and nothing warns.
Settings valid_settings();

struct SettingState {
  std::string name;
  std::string value;    ///< The environment's value, or else the default, which may be empty.
  bool is_set = false;  ///< Whether the environment sets it.
  std::string problem;  ///< The error that a bad value gives.
};

/// Lists every known setting, for `ferry doctor`. It neither throws nor warns.
std::vector<SettingState> setting_states();

/// Maps each `FERRY_*` name in the environment that is not a setting, and is not meant for tests or builds
/// alone, to the setting that is most like it.
std::map<std::string, std::string> unknown_settings();

/// Returns CUDA_HOME, or the toolkit's usual folder.
std::string cuda_home();

}  // namespace ferry
