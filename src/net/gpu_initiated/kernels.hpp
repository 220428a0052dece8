// A plugin's own copy of the kernels across nodes. It has its own CUDA runtime too, which must launch them.
#pragma once

#include "backend/device.hpp"

namespace ferry {

const void* courier_plan_kernel();
const void* courier_dispatch_kernel();
const void* courier_combine_kernel(Type type);

/// On the current GPU, which is `device`.
void load_courier_kernels(int device);
void launch_courier_kernel(const Device::Launch& launch);

}  // namespace ferry
