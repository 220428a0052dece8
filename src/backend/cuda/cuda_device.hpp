// The CUDA backend: it launches the kernels of each step of a call on the caller's stream.
#pragma once

#include "backend/device.hpp"

namespace ferry {

/// `index` -1 means the current device.
std::unique_ptr<Device> make_cuda_device(int index, const Settings& settings);

}  // namespace ferry
