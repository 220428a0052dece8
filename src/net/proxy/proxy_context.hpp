// The network context of a transport whose writes a proxy thread posts: its rails, and the memory that they
// touch.
#pragma once

#include "net/network_context.hpp"

namespace ferry {

std::unique_ptr<NetworkContext> make_proxy_context(const NetworkContext::Setup& setup);

}  // namespace ferry
