#include "net/transport_selection.hpp"

#include <algorithm>
#include <array>

#include "bootstrap/agree.hpp"
#include "bootstrap/nic_choice.hpp"
#include "bootstrap/windows.hpp"
#include "common/log.hpp"

namespace ferry {
namespace {

struct RankLocation {
  std::uint64_t host;
  std::array<char, 32> gpu;
};

struct KnownPlugin {
  std::string_view name;
  /// Its usual providers. If there are none, the name takes no suffix.
  std::array<std::string_view, 4> providers;
};

constexpr std::array<KnownPlugin, 4> kKnownPlugins{{{"libfabric", {"efa", "verbs", "tcp", "shm"}},
                                                    {"nixl", {"UCX", "LIBFABRIC"}},
                                                    {"nvshmem", {}},
                                                    {"gin", {}}}};

TransportState state_of(const std::string& plugin, const ProviderQuery& query) {
  const std::string name = query.name.empty() ? plugin : concat(plugin, ':', query.name);
  try {
    return {name, true, "", providers_in_plugin(plugin, query).at(0)->nics()};
  } catch (const std::exception& error) {
    return {name, false, error.what(), {}};
  }
}

std::vector<Nic> choose_nics(const Provider& provider, const std::vector<RankLocation>& locations, int rank,
                             const Settings& settings) {
  std::vector<std::string> gpus;
  int local_rank = 0;
  for (int other = 0; other < static_cast<int>(locations.size()); ++other) {
    if (other == rank) local_rank = static_cast<int>(gpus.size());
    if (locations[other].host == locations[rank].host) {
      const auto& gpu = locations[other].gpu;
      gpus.emplace_back(gpu.begin(), std::ranges::find(gpu, '\0'));
    }
  }
  const std::vector<Nic>& all = provider.nics();
  std::vector<int> rails{0};
  if (!settings.nics.empty()) {
    rails = named_nics(settings.nics, local_rank, all);
  } else if (all.size() > 1) {
    rails = assign_nics(Topology::of_this_machine(), gpus, all)[local_rank];
  }
  std::vector<Nic> nics(rails.size());
  std::ranges::transform(rails, nics.begin(), [&](int index) { return all[index]; });
  return nics;
}

}  // namespace

TransportName TransportName::parse(const std::string& text, const char* origin) {
  if (text == "auto") return {};
  for (const KnownPlugin& known : kKnownPlugins) {
    const std::string plugin(known.name);
    if (text == plugin) return {plugin, ""};
    if (!known.providers[0].empty() && text.starts_with(plugin + ':') && text.size() > plugin.size() + 1) {
      return {plugin, text.substr(plugin.size() + 1)};
    }
  }
  reject(origin, " is \"", text, R"("; use "auto", "libfabric", "nixl", "nvshmem" or "gin", )",
         R"(or name a provider as in "libfabric:efa" and "nixl:UCX")");
}

std::vector<std::shared_ptr<Provider>> providers_in_plugin(const std::string& plugin,
                                                           const ProviderQuery& query) {
  return load_plugin(plugin).providers(query);
}

std::string SelectedTransport::describe() const {
  return nics.empty() ? provider->name() : concat(provider->name(), " (", join(nics, &Nic::name), ")");
}

SelectedTransport select_transport(const Group& group, const TransportName& name, const FindProviders& find,
                                   const std::string& gpu, int cuda_device, const Settings& settings) {
  const std::vector<RankLocation> locations = agree(group, [&] {
    RankLocation location{host_id(), {}};
    gpu.copy(location.gpu.data(), location.gpu.size() - 1);
    return location;
  });
  const bool one_host =
      std::ranges::count(locations, locations[0].host, &RankLocation::host) == std::ssize(locations);
  const Selection selection =
      select_provider(group, name, find, {one_host, cuda_device, rdma_devices()}, settings);
  if (group.rank == 0) log(settings, LogLevel::kInfo, 0, selection.reason);
  if (!selection.warning.empty()) log(settings, LogLevel::kWarn, group.rank, selection.warning);

  SelectedTransport transport{selection.provider, {}};
  if (transport.provider->posts_from_kernels()) return transport;
  agree(group, [&] { transport.nics = choose_nics(*transport.provider, locations, group.rank, settings); });
  return transport;
}

std::vector<TransportState> transport_states(const ProviderQuery& query) {
  std::vector<TransportState> states;
  for (const KnownPlugin& known : kKnownPlugins) {
    const std::string plugin(known.name);
    const size_t first = states.size();
    for (const std::string_view provider : known.providers) {
      if (provider.empty() && states.size() > first) break;
      states.push_back(state_of(plugin, {std::string(provider), query.one_host, query.cuda_device}));
    }
    // If all providers fail for the same reason, report it once, as the plugin's.
    const auto differs = [&](const TransportState& state) {
      return state.usable || state.reason != states[first].reason;
    };
    if (std::none_of(states.begin() + first, states.end(), differs)) {
      states.resize(first + 1);
      states[first].name = plugin;
    }
  }
  return states;
}

}  // namespace ferry
