// The address of a NIXL rail, as ranks exchange it at set-up.
#pragma once

#include <cstring>

#include "net/plugins/nixl/agent.hpp"

namespace ferry::nixl {

struct Address {
  std::string backend;
  Range region;
  std::string metadata;  ///< The metadata of the rail's NIXL agent.
};

/// Its version changes with the format of the addresses or the notifications that rails exchange.
inline std::string preamble(const std::string& backend) { return concat("ferry/nixl/1/", backend, '/'); }

struct AddressHeader {
  Range region;
  std::uint64_t metadata_bytes;
};

inline std::string encode(const Address& address) {
  const AddressHeader header{address.region, address.metadata.size()};
  return preamble(address.backend).append(reinterpret_cast<const char*>(&header), sizeof header) +
         address.metadata;
}

/// Throws an `Error` unless `text` is whole, and comes from a rail on `backend`.
inline Address decode(const std::string& text, const std::string& backend) {
  const std::string start = preamble(backend);
  if (!text.starts_with(start)) {
    throw Error(concat("a peer's address is not one of nixl:", backend,
                       "; use the same provider and version of Ferry on all ranks"));
  }
  AddressHeader header{};
  const std::size_t fixed = start.size() + sizeof header;
  if (text.size() > fixed) std::memcpy(&header, text.data() + start.size(), sizeof header);
  const Range& region = header.region;
  if (text.size() <= fixed || header.metadata_bytes != text.size() - fixed || region.bytes <= 0 ||
      region.start + region.bytes < region.start || region.cuda_device < -1) {
    throw Error(concat("a peer's address of ", text.size(),
                       " bytes is malformed; run the same version of Ferry on all ranks"));
  }
  return {backend, region, text.substr(fixed)};
}

}  // namespace ferry::nixl
