#include "backend/cuda/plan_kernel.cuh"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* courier_plan_kernel() { return reinterpret_cast<const void*>(ferry_plan<true, CourierTeam>); }

}  // namespace ferry
