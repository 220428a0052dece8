// The gateway of a transport whose writes a proxy thread posts: its rails, and the memory that they touch.
#pragma once

#include "net/network_context.hpp"

namespace ferry {

std::unique_ptr<Gateway> make_proxy_gateway(const Gateway::Site& site);

}  // namespace ferry
