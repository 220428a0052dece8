#include "devices/cuda/kernels.hpp"
#include "devices/cuda/plan_kernel.cuh"

namespace ferry {

const void* plan_kernel(bool across) {
  return reinterpret_cast<const void*>(across ? ferry_plan<true> : ferry_plan<false>);
}

}  // namespace ferry
