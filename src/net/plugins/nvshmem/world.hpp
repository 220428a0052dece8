// The process-wide NVSHMEM state. NVSHMEM allows a process one set of PEs and one GPU.
//
// Ferry starts NVSHMEM if the application has not, and never finalises it, because that waits for every PE.
#pragma once

#include <mutex>

#include "net/plugins/nvshmem/heap.hpp"
#include "net/plugins/nvshmem/port.hpp"
#include "net/transport.hpp"

namespace ferry {

struct NvshmemWorld {
  /// Collective. The group must be all of the PEs, in any order, and `pes` gets each rank's.
  static NvshmemWorld& join(const Group& group, const ProviderQuery& query, std::vector<int>& pes);

  uint64_t id;  ///< It is equal on all PEs, and not 0.
  int device;
  std::string origin;  ///< Who started NVSHMEM and how, for the log.
  NvshmemQueues queues;
  NvshmemHeap heap;
  std::mutex mutex{};  ///< Guards `heap`.
};

/// Whether anyone has begun to initialise NVSHMEM in this process.
bool nvshmem_has_started();

}  // namespace ferry
