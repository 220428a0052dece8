// Instantiates the internode combine kernels for GPU-initiated transports.
#include "backend/cuda/combine_kernel.cu"
#include "net/gpu_initiated/gpu_transport_warp.cuh"
#include "net/gpu_initiated/kernels.hpp"

namespace ferry {

const void* gpu_transport_combine_kernel(Type type) {
  auto* kernel = ferry_combine<Scope::kAcross, Type::kFloat32, GpuTransportWarp>;
  if (type == Type::kBFloat16) kernel = ferry_combine<Scope::kAcross, Type::kBFloat16, GpuTransportWarp>;
  if (type == Type::kFloat16) kernel = ferry_combine<Scope::kAcross, Type::kFloat16, GpuTransportWarp>;
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace ferry
