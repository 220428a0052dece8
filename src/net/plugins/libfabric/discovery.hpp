// Asking libfabric what it can do on this host.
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
  std::vector<Handle<fi_info>> lists;  ///< What the offers point into.
  std::vector<FabricNic> entries;
};

/// `provider` is efa, verbs, tcp or shm. It has no offers if it cannot work here.
Discovery discover(const std::string& provider, bool one_host);

/// The version of the interface that Ferry asks for.
std::uint32_t api_version();

}  // namespace ferry::libfabric
