// The state of one exchange that the NVSHMEM plugin's device code reads. `Network::port` points to it.
#pragma once

#if __has_include(<c_api/nvshmem_version.h>)  // From 3.9 on.
#include <c_api/nvshmem_version.h>
#else
#include <non_abi/nvshmem_version.h>
#endif

#include "common/wire.hpp"

// The `nvshmemx_qp_*` calls became public in 3.5.19.
#define FERRY_NVSHMEM_HAS_QUEUES                                                  \
  (NVSHMEM_VENDOR_MAJOR_VERSION * 1000000 + NVSHMEM_VENDOR_MINOR_VERSION * 1000 + \
       NVSHMEM_VENDOR_PATCH_VERSION >=                                            \
   3005019)

namespace ferry {

struct NvshmemQueues {
  int32_t handles[Signal::kQueues];  ///< They are used from 3.5.19 on.
  bool distinct;  ///< Set only where the GPU drives the NIC. Otherwise all handles are the default one.
};

struct NvshmemPort {
  std::byte* memory;  ///< It is a symmetric address, like `words`.
  uint64_t* words;
  NvshmemQueues queues;
  int32_t pes[kMaxRanks];  ///< Indexed by rank in the group.
};

/// Waits until all that this process's kernels have posted is delivered, which the host's own quiet does not.
void quiet_nvshmem_kernels();

}  // namespace ferry
