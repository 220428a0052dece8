// How the JIT specialises a kernel. `with_constants(call)` is the call, with the values of its `KernelKey` as
// constants. The compiler dissolves the copy, unless an array in it is indexed at run time. A copy is needed
// because `__builtin_assume` does not fold a kernel's arguments.
#pragma once

#include "common/calls.hpp"

namespace ferry {

#ifdef __CUDACC_RTC__
FERRY_WORK DispatchCall with_constants(DispatchCall call) {
  call.plan.route.shape.num_topk = FERRY_KEY_NUM_TOPK;
  call.fields[0].bytes = FERRY_KEY_ROW_BYTES;
  call.fields[1].bytes = FERRY_KEY_SCALE_BYTES;
  return call;
}

FERRY_WORK CombineCall with_constants(CombineCall call) {
  call.route.shape.num_topk = FERRY_KEY_NUM_TOPK;
  call.row_bytes = FERRY_KEY_ROW_BYTES;
  return call;
}
#else
template <class Call>
FERRY_WORK const Call& with_constants(const Call& call) {
  return call;
}
#endif

}  // namespace ferry
