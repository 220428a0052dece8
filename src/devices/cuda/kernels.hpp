// The kernels, for `cudaLaunchKernel`. Each takes a `Node`, its call and, if it moves rows, a geometry. Those
// for one node are apart from those across nodes, so that they keep their registers for the movers.
#pragma once

#include "ferry/types.hpp"

namespace ferry {

const void* plan_kernel(bool across);
const void* dispatch_kernel(bool across);
const void* combine_kernel(bool across, Type type);

}  // namespace ferry
