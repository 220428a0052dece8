// A rail on one NIXL agent.
//
// NIXL has no tags, so a write carries its own in a notification, which NIXL holds back until the write is
// whole. NIXL calls a write done once that has left, when the writer's exit could still lose it. So the
// receiver answers with a receipt, and only then is the write delivered.
#pragma once

#include "net/plugins/nixl/backends.hpp"
#include "net/transport.hpp"

namespace ferry::nixl {

/// Told the place of each write that has arrived, before its event.
using OnArrival = std::function<void(std::int64_t offset, std::int64_t bytes)>;

/// Its calls block wherever the back end's do.
std::unique_ptr<Rail> open_rail(const BackendOptions& options, const Region& region,
                                OnArrival on_arrival = nullptr);

}  // namespace ferry::nixl
