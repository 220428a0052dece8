#include "devices/cuda/dispatch_kernel.cu"
#include "transports/couriers/courier_team.cuh"
#include "transports/couriers/kernels.hpp"

namespace ferry {

const void* courier_dispatch_kernel() {
  return reinterpret_cast<const void*>(ferry_dispatch<Scope::kAcross, CourierTeam>);
}

}  // namespace ferry
