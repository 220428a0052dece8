#include "devices/cuda/plan_kernel.cuh"
#include "transports/couriers/courier_team.cuh"
#include "transports/couriers/kernels.hpp"

namespace ferry {

const void* courier_plan_kernel() { return reinterpret_cast<const void*>(ferry_plan<true, CourierTeam>); }

}  // namespace ferry
