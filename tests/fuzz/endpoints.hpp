// What the control socket relies on in an endpoint that a decoder has accepted.
#pragma once

#include "fault/directory.hpp"
#include "input.hpp"

namespace ferry::fuzz {

inline void require_usable(const ControlEndpoint& endpoint, int ranks) {
  require(endpoint.rank >= 0 && endpoint.rank < ranks, "an endpoint is of a rank of the group");
  const std::optional<SocketAddress> remote = endpoint.address_from(endpoint.host + 1);
  require(!remote || remote->storage.ss_family == AF_INET || remote->storage.ss_family == AF_INET6,
          "another host is reached over IP");
}

}  // namespace ferry::fuzz
