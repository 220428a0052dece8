// A GPU-initiated plugin's own copy of the internode kernels. The plugin also has its own copy of the CUDA
// runtime, which must be the one that launches them.
#pragma once

#include "backend/device.hpp"

namespace ferry {

const void* gpu_transport_plan_kernel();
const void* gpu_transport_dispatch_kernel();
const void* gpu_transport_combine_kernel(Type type);

/// Loads the kernels on the current GPU, which must be `device`.
void load_gpu_transport_kernels(int device);
void launch_gpu_transport_kernel(const Device::Launch& launch);

}  // namespace ferry
