// The network context of a GPU-initiated transport, whose writes the kernels post themselves.
#pragma once

#include "net/network_context.hpp"

namespace ferry {

/// Collective.
std::unique_ptr<NetworkContext> make_gpu_initiated_context(const Group& group,
                                                           const NetworkContext::Setup& setup);

}  // namespace ferry
