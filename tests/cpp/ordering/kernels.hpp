// The kernels for a `CheckedWarp`, compiled so that it sees their plain loads and stores.
#pragma once

#include "common/calls.hpp"
#include "ordering/checked_warp.hpp"

namespace ferry::test {

// The arguments are copies, which like a kernel's parameters are no memory that warps share.
void run_checked(CheckedWarp& warp, Node node, PlanCall call, Tuning tuning);
void run_checked(CheckedWarp& warp, Node node, DispatchCall call, Tuning tuning);
void run_checked(CheckedWarp& warp, Node node, CombineCall call, Tuning tuning);

}  // namespace ferry::test
