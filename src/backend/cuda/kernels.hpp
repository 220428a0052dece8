// The kernels, for `cudaLaunchKernel`. Each takes a `Node`, its call and, if it moves rows, a geometry.
#pragma once

#include "common/calls.hpp"

namespace ferry {

/// It takes only its call.
const void* dispatch_layout_kernel();
const void* copy_ids_kernel();
const void* plan_kernel(bool across);
// cmake/Kernels.cmake instantiates these two in several sources, so that they compile side by side.
template <Scope kScope>
const void* dispatch_kernel();
template <Scope kScope, Type kType>
const void* combine_kernel();
const void* low_latency_dispatch_kernel(FastPath path);
const void* low_latency_combine_kernel(FastPath path, Type type);

}  // namespace ferry
