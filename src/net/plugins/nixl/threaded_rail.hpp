// Wraps a rail whose calls may block for ever in one whose calls never block.
//
// NIXL's LIBFABRIC back end retries without end when it cannot connect to a peer. So such a rail runs on a
// thread of its own, which is detached if it is still stuck when the rail closes.
#pragma once

#include "net/plugins/nixl/rail.hpp"

namespace ferry::nixl {

using OpenInner = std::function<std::unique_ptr<Rail>(const Region&, OnArrival)>;

/// A detached thread may still receive. A NIC then writes to pages that it has pinned, but software would
/// write to whatever next has their addresses. For that case `bounce` gives the inner rail a copy of the
/// region, which lives as long as the thread.
std::unique_ptr<Rail> threaded_rail(const Region& region, bool bounce, const OpenInner& open);

}  // namespace ferry::nixl
