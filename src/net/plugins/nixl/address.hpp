// What a peer needs to write to a rail.
#pragma once

#include "net/plugins/nixl/agent.hpp"

namespace ferry::nixl {

struct Address {
  std::string backend;
  Range region;
  std::string metadata;  ///< NIXL's own.
};

std::string encode(const Address& address);
/// Throws an `Error` unless `text` is whole, and comes from a rail on `backend`.
Address decode(const std::string& text, const std::string& backend);

}  // namespace ferry::nixl
