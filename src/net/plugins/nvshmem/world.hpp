// This process's membership of NVSHMEM, which has one set of PEs and one GPU for a process.
//
// Ferry starts it if the application has not, and never ends it: finalising waits for every PE.
#pragma once

#include <mutex>

#include "net/plugins/nvshmem/heap.hpp"
#include "net/plugins/nvshmem/port.hpp"
#include "net/transport.hpp"

namespace ferry {

struct NvshmemWorld {
  /// Collective. The group must be all of the PEs, in any order, and `pes` gets each rank's.
  static NvshmemWorld& join(const Group& group, const ProviderQuery& query, std::vector<int>& pes);

  uint64_t id;  ///< Equal on all its PEs, and not 0.
  int device;
  std::string origin;  ///< For the log.
  NvshmemQueues queues;
  NvshmemHeap heap;
  std::mutex mutex{};  ///< For the heap.
};

/// Whether anyone has begun to initialise NVSHMEM in this process.
bool nvshmem_has_started();

}  // namespace ferry
