// Asks libfabric which NICs a provider can use on this host.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "net/plugins/libfabric/handles.hpp"
#include "net/plugins/libfabric/nic_selection.hpp"

namespace ferry::libfabric {

struct Discovery {
  std::string provider;
  Medium medium = Medium::kSockets;
  std::vector<Handle<fi_info>> lists;  ///< Owns what `entries` point into.
  std::vector<FabricNic> entries;
};

/// `provider` is efa, verbs, tcp or shm. The result has no entries if the provider cannot work here.
Discovery discover(const std::string& provider, bool one_host);

/// The version of the interface that Ferry asks for.
std::uint32_t api_version();

}  // namespace ferry::libfabric
