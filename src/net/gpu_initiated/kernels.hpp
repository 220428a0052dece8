// A plugin's own copy of the kernels across nodes. It has its own CUDA runtime too, which must launch them.
#pragma once

#include "backend/device.hpp"

namespace ferry {

const void* gpu_transport_plan_kernel();
const void* gpu_transport_dispatch_kernel();
const void* gpu_transport_combine_kernel(Type type);

/// On the current GPU, which is `device`.
void load_gpu_transport_kernels(int device);
void launch_gpu_transport_kernel(const Device::Launch& launch);

}  // namespace ferry
