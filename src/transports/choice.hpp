// Which provider a group uses, and which of its NICs each rank does.
#pragma once

#include <functional>

#include "core/settings.hpp"
#include "ferry/group.hpp"
#include "transports/transport.hpp"

namespace ferry {

/// As in `Config::transport`.
struct TransportName {
  std::string plugin;
  std::string provider;  ///< Empty for the best.

  /// Throws `std::invalid_argument`, naming `origin`. Loads nothing.
  static TransportName parse(const std::string& text, const char* origin);
};

using FindProviders =
    std::function<std::vector<std::shared_ptr<Provider>>(const std::string& plugin, const ProviderQuery&)>;
std::vector<std::shared_ptr<Provider>> providers_in_plugin(const std::string& plugin,
                                                           const ProviderQuery& query);

struct Attachment {
  std::shared_ptr<Provider> provider;
  std::vector<Nic> nics;  ///< One for each rail.

  /// Such as "efa (rdmap79s0, rdmap80s0)".
  std::string describe() const;
};

/// Collective. `gpu` is the PCI address of this rank's GPU, and `cuda_device` its index, if it has one.
Attachment attach(const Group& group, const TransportName& name, const FindProviders& find,
                  const std::string& gpu, int cuda_device, const Settings& settings);

}  // namespace ferry
