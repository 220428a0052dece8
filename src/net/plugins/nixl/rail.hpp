// The `Rail` that writes through one NIXL agent.
//
// NIXL has no immediate data, so a write carries its tag in a notification, which NIXL holds back until the
// write is whole. NIXL calls a write done once that has left, when the writer's exit could still lose it. So
// the receiver sends an acknowledgement, and only then does the write count as delivered.
#pragma once

#include "net/plugins/nixl/backends.hpp"
#include "net/transport.hpp"

namespace ferry::nixl {

/// Is called with the range of each write that has arrived, before the write's event.
using OnArrival = std::function<void(std::int64_t offset, std::int64_t bytes)>;

/// The rail's calls block wherever the back end's do.
std::unique_ptr<Rail> open_rail(const BackendOptions& options, const Region& region,
                                OnArrival on_arrival = nullptr);

using OpenInner = std::function<std::unique_ptr<Rail>(const Region&, OnArrival)>;

/// Runs the rail that `open` returns on a thread of its own, so that no call blocks.
///
/// A detached thread may still receive. A NIC then writes to pages that it has pinned, but software would
/// write to whatever next has their addresses. For that case `bounce` gives the inner rail a copy of the
/// region, which lives as long as the thread.
std::unique_ptr<Rail> threaded_rail(const Region& region, bool bounce, const OpenInner& open);

}  // namespace ferry::nixl
