// The network context of a transport whose writes a proxy thread posts. It owns the proxy, its FIFO and any
// staging buffer in host memory.
#pragma once

#include "net/network_context.hpp"

namespace ferry {

std::unique_ptr<NetworkContext> make_proxy_context(const NetworkContext::Setup& setup);

}  // namespace ferry
