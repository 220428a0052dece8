// Compiling with NVRTC, and loading with the CUDA runtime.
#pragma once

#include "devices/cuda/jit/specialiser.hpp"

namespace ferry {

/// One for each GPU, which all exchanges of the process share. It touches neither CUDA nor NVRTC until it
/// is asked for a kernel.
Specialiser& specialiser_of(int device);

}  // namespace ferry
