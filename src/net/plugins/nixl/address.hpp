// The address of a NIXL rail, as ranks exchange it at set-up.
#pragma once

#include "net/plugins/nixl/agent.hpp"

namespace ferry::nixl {

struct Address {
  std::string backend;
  Range region;
  std::string metadata;  ///< The metadata of the rail's NIXL agent.
};

std::string encode(const Address& address);
/// Throws an `Error` unless `text` is whole, and comes from a rail on `backend`.
Address decode(const std::string& text, const std::string& backend);

}  // namespace ferry::nixl
