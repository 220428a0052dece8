// The balancing kernels, for `cudaLaunchKernel`. Each takes only its call.
#pragma once

#include "common/balance_call.hpp"

namespace ferry {

const void* balance_kernel(BalanceCall::Step step);

}  // namespace ferry
