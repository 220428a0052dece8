// Compiling with NVRTC, and loading with the CUDA runtime.
#pragma once

#include "backend/cuda/jit/jit.hpp"

namespace ferry {

/// One for each GPU, which all exchanges of the process share. It touches neither CUDA nor NVRTC until it
/// is asked for a kernel.
Jit& jit_of(int device);

}  // namespace ferry
