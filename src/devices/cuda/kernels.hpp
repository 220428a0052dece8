// The kernels, for `cudaLaunchKernel`. Each takes a `Node`, its call and, if it moves rows, a geometry.
#pragma once

#include "ferry/types.hpp"

namespace ferry {

const void* plan_kernel();
const void* dispatch_kernel();
const void* combine_kernel(Type type);

}  // namespace ferry
