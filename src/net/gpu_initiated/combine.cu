#include "backend/cuda/combine_kernel.cu"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* courier_combine_kernel(Type type) {
  auto* kernel = ferry_combine<Scope::kAcross, Type::kFloat32, CourierTeam>;
  if (type == Type::kBFloat16) kernel = ferry_combine<Scope::kAcross, Type::kBFloat16, CourierTeam>;
  if (type == Type::kFloat16) kernel = ferry_combine<Scope::kAcross, Type::kFloat16, CourierTeam>;
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace ferry
