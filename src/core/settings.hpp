// The environment variables that Ferry reads. Each new exchange reads them again.
#pragma once

namespace ferry {

/// In ascending order of width.
enum class CpuIsa { kPortable, kAvx2, kAvx512 };

enum class CudaWindow { kAuto, kFabric, kVmm, kIpc };

struct Settings {
  CpuIsa widest_isa = CpuIsa::kAvx512;         ///< FERRY_CPU_ISA
  CudaWindow cuda_window = CudaWindow::kAuto;  ///< FERRY_CUDA_WINDOW
};

Settings read_settings();

}  // namespace ferry
