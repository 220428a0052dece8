// Selects the transport of a group and the NICs of each rank. This is the first step of connecting several
// nodes.
#pragma once

#include <functional>

#include "common/settings.hpp"
#include "ferry/group.hpp"
#include "net/transport.hpp"

namespace ferry {

/// A parsed value of `Config::transport`.
struct TransportName {
  std::string plugin;    ///< It is empty for "auto".
  std::string provider;  ///< It is empty to take the plugin's best.

  /// Throws `std::invalid_argument`, which names `origin`. This loads no plugin.
  static TransportName parse(const std::string& text, const char* origin);
};

using FindProviders =
    std::function<std::vector<std::shared_ptr<Provider>>(const std::string& plugin, const ProviderQuery&)>;
std::vector<std::shared_ptr<Provider>> providers_in_plugin(const std::string& plugin,
                                                           const ProviderQuery& query);

struct SelectedTransport {
  std::shared_ptr<Provider> provider;
  std::vector<Nic> nics;  ///< There is one for each rail, and none if the provider posts from kernels.

  /// Returns a text such as "efa (rdmap79s0, rdmap80s0)".
  std::string describe() const;
};

/// Collective. `gpu` is the PCI address of this rank's GPU, and `cuda_device` its index, if it has one.
SelectedTransport select_transport(const Group& group, const TransportName& name, const FindProviders& find,
                                   const std::string& gpu, int cuda_device, const Settings& settings);

struct TransportState {
  std::string name;  ///< The name as `Config::transport` takes it, such as "libfabric:efa".
  bool usable = false;
  std::string reason;  ///< Why it is not usable, with the remedy.
  std::vector<Nic> nics;
};

/// Lists the transports for `ferry doctor`, with an entry for each provider, or one for a plugin that cannot
/// be loaded. It loads every plugin, connects to nothing, and ignores `query.name`.
std::vector<TransportState> transport_states(const ProviderQuery& query);

}  // namespace ferry
