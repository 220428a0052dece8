// The gateway of a transport whose writes the kernels post themselves.
#pragma once

#include "net/network_context.hpp"

namespace ferry {

/// Collective.
std::unique_ptr<Gateway> make_courier_gateway(const Group& group, const Gateway::Site& site);

}  // namespace ferry
