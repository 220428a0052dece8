// Ranks the providers that all ranks of a group have, and picks the best. `select_transport` calls this at
// set-up.
#pragma once

#include "net/plugins/sysfs/rdma_devices.hpp"
#include "net/transport_selection.hpp"

namespace ferry {

/// What a rank knows before it loads any plugin.
struct Capabilities {
  bool one_host = false;
  int cuda_device = -1;
  std::vector<std::string> rdma_devices{};
};

struct Selection {
  std::shared_ptr<Provider> provider;
  std::string reason;   ///< It is the same on all ranks.
  std::string warning;  ///< It is set on one rank at most.
};

/// Collective. It does not ask `find` for a plugin that could not beat an earlier one. Throws `SetupError`.
Selection select_provider(const Group& group, const TransportName& name, const FindProviders& find,
                          const Capabilities& here, const Settings& settings);

}  // namespace ferry
