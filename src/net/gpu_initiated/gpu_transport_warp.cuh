// The warp type of the GPU-initiated kernels. The kernels are compiled for it once, and each plugin links
// them with its own definitions of the four operations of kernels/internode/gpu_endpoint.hpp.
#pragma once

#include "backend/cuda/cuda_warp.cuh"
#include "kernels/internode/gpu_endpoint.hpp"

namespace ferry {

class GpuTransportWarp : public CudaWarp {
 public:
  static __device__ void put(const void* port, PutDescriptor request);
  static __device__ void advance(const void* port, int32_t rank, Signal signal);
  static __device__ bool has_reached(const void* port, Signal signal);
  static __device__ uint64_t flush(const void* port, Backlog backlog);
};

template <>
struct EndpointOf<GpuTransportWarp> {
  using Type = GpuEndpoint<GpuTransportWarp>;
};

}  // namespace ferry
