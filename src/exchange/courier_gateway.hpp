// The gateway of a transport whose writes the kernels post themselves.
#pragma once

#include "exchange/gateway.hpp"

namespace ferry {

/// Collective.
inline std::unique_ptr<Gateway> make_courier_gateway(const Group& /*group*/, const Gateway::Site& site) {
  throw Error(site.attachment.provider->name() + " posts from kernels, which this build cannot do");
}

}  // namespace ferry
