// Waits for the queue pairs of individual outboxes. This is separate from post.cu so that a test can run it
// on the host. Include it after NVSHMEM's device API, of 3.5.19 or later.
#pragma once

#include "net/plugins/nvshmem/port.hpp"

namespace ferry {

/// Waits until the messages from `backlog.delivered` up to `backlog.wanted` are delivered. A queue pair holds
/// one outbox's puts, so the later messages stay on their way. It needs `port.queues.distinct`.
FERRY_WORK void quiet_outboxes(const NvshmemPort& port, const Backlog& backlog) {
  for (uint64_t message = backlog.delivered; message < backlog.wanted; ++message) {
    const nvshmemx_qp_handle_t handle = port.queues.handles[Signal::arrival(0, message).queue()];
    // NVSHMEM (3.5.19 to 3.9.1 at least) compares the count of handles with NVSHMEMX_QP_DEFAULT, which is 1.
    // Given one handle, it would ignore that and wait for its default queue pairs. So it gets the same twice.
    nvshmemx_qp_handle_t twice[2] = {handle, handle};
    nvshmemx_qp_quiet(port.pes[backlog.rank], twice, 2);
  }
}

}  // namespace ferry
