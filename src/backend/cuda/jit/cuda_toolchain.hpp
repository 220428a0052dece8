// The JIT's real toolchain, which compiles with NVRTC and loads with the CUDA runtime.
#pragma once

#include "backend/cuda/jit/jit.hpp"

namespace ferry {

/// Returns the GPU's JIT, which all exchanges of the process share. It touches neither CUDA nor NVRTC until
/// it is asked for a kernel.
Jit& jit_of(int device);

}  // namespace ferry
