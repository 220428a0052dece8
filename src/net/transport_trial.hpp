// Tries a transport at set-up before it is chosen, because a library may claim more than its host can do.
#pragma once

#include "backend/device.hpp"
#include "net/transport_selection.hpp"

namespace ferry {

/// Collective. Writes a pattern each way on every path between the nodes, in the kind of memory that the
/// exchange would use, and checks the bytes. Throws `SetupError` if they are wrong, or if nothing moves for a
/// few seconds or for the timeout.
void try_transport(const Group& group, const Nodes& nodes, Device& device, const SelectedTransport& transport,
                   double timeout_seconds);

}  // namespace ferry
