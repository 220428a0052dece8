// Selects the transport of a group and the NICs of each rank. This is the first step of connecting several
// nodes.
#pragma once

#include <functional>

#include "bootstrap/nic_choice.hpp"
#include "common/settings.hpp"
#include "net/plugins/sysfs/nics.hpp"
#include "net/transport.hpp"

namespace ferry {

/// A parsed value of `Config::transport`.
struct TransportName {
  std::string plugin;    ///< It is empty for "auto".
  std::string provider;  ///< It is empty to take the plugin's best.

  /// Ignores case and spaces, and takes a usual provider without its plugin. Throws `std::invalid_argument`,
  /// which names `origin`. This loads no plugin.
  static TransportName parse(const std::string& text, const char* origin);
  /// Returns the full name, which is equal for all spellings.
  std::string text() const;
  /// The plugins to look in, in order.
  std::vector<std::string> plugins() const {
    return plugin.empty() ? std::vector<std::string>{"libfabric", "nixl"} : std::vector{plugin};
  }
};

/// Loads `libferry_<name>.so` from the folder of the binary that holds this code, and never unloads it.
/// Any thread may call it. Throws an `Error` that says what is missing.
const Plugin& load_plugin(const std::string& name);

using FindProviders =
    std::function<std::vector<std::shared_ptr<Provider>>(const std::string& plugin, const ProviderQuery&)>;
std::vector<std::shared_ptr<Provider>> providers_in_plugin(const std::string& plugin,
                                                           const ProviderQuery& query);

/// What a rank knows before it loads any plugin.
struct Capabilities {
  bool one_host = false;
  int cuda_device = -1;
  std::vector<std::string> rdma_devices{};
  std::string why_no_gpu_direct{};  ///< Why no NIC can write to the rank's window, if none can.
  HostRanks host{};
};

/// Collective. `gpu` is the PCI address of this rank's GPU, and `cuda_device` its index, if it has one.
Capabilities find_capabilities(const Group& group, const std::string& gpu, int cuda_device,
                               const std::string& why_no_gpu_direct);

struct SelectedTransport {
  std::shared_ptr<Provider> provider;
  std::vector<Nic> nics;  ///< There is one for each rail, and none if the provider posts from kernels.
  std::string
      why_staged;  ///< Why this rank's messages lie in host memory, and not in its window, if they do.

  /// Returns a text such as "efa (rdmap79s0, rdmap80s0)".
  std::string describe() const;
};

inline bool staged_unasked(const SelectedTransport& transport, const Capabilities& here,
                           const Settings& settings) {
  return here.cuda_device >= 0 && !transport.why_staged.empty() && settings.gpu_direct != Toggle::kOff;
}

inline bool drops_traffic_marks(const SelectedTransport& transport, const Settings& settings) {
  return settings.traffic_marks.any() && transport.provider->ignores_traffic_marks();
}

struct Selection {
  SelectedTransport transport;
  std::string reason;   ///< It is the same on all ranks.
  std::string warning;  ///< It is set on one rank at most.
};

/// Collective. Throws `SetupError` if the transport does not move bytes. See transport_trial.hpp.
using TryTransport = std::function<void(const SelectedTransport&)>;

/// Collective. It does not ask `find` for a plugin that could not beat an earlier one. Throws `SetupError`.
Selection select_provider(const Group& group, const TransportName& name, const FindProviders& find,
                          const TryTransport& trial, const Capabilities& here, const Settings& settings);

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
