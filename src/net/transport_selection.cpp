#include "net/transport_selection.hpp"

#include <algorithm>
#include <array>

#include "bootstrap/agree.hpp"
#include "bootstrap/windows.hpp"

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
  const std::string name = TransportName{plugin, query.name}.text();
  try {
    return {name, true, "", providers_in_plugin(plugin, query).at(0)->nics()};
  } catch (const std::exception& error) {
    return {name, false, error.what(), {}};
  }
}

}  // namespace

TransportName TransportName::parse(const std::string& text, const char* origin) {
  const std::vector<std::string_view> parts = split(text, ':');
  const std::string first = lower_case(parts.front());
  const std::string last = lower_case(parts.back());
  if (parts.size() == 1 && first == "auto") return {};
  for (const KnownPlugin& known : kKnownPlugins) {
    if (parts.size() == 1 && first == known.name) return {first, ""};
  }
  for (const KnownPlugin& known : kKnownPlugins) {
    const std::string plugin(known.name);
    if (last.empty() || known.providers[0].empty() || parts.size() > 2) continue;
    if (parts.size() == 2 && first != plugin) continue;
    const auto* usual = std::ranges::find(known.providers, last, lower_case);
    if (usual != known.providers.end()) return {plugin, std::string(*usual)};
    // libfabric's names are in lower case, and NIXL's are in any.
    if (plugin == "libfabric" && (parts.size() == 2 || last.starts_with("efa-"))) return {plugin, last};
    if (parts.size() == 2) return {plugin, std::string(parts.back())};
  }
  reject(origin, " is \"", text, R"("; use "auto", "libfabric", "nixl", "nvshmem" or "gin", )",
         R"(or name a provider as in "libfabric:efa" and "nixl:UCX")");
}

std::string TransportName::text() const {
  if (plugin.empty()) return "auto";
  return provider.empty() ? plugin : concat(plugin, ':', provider);
}

std::vector<std::shared_ptr<Provider>> providers_in_plugin(const std::string& plugin,
                                                           const ProviderQuery& query) {
  return load_plugin(plugin).providers(query);
}

std::string SelectedTransport::describe() const {
  return nics.empty() ? provider->name() : concat(provider->name(), " (", join(nics, &Nic::name), ")");
}

Capabilities find_capabilities(const Group& group, const std::string& gpu, int cuda_device,
                               const std::string& why_no_gpu_direct) {
  const std::vector<RankLocation> locations = agree(group, [&] {
    RankLocation location{host_id(), {}};
    gpu.copy(location.gpu.data(), location.gpu.size() - 1);
    return location;
  });
  HostRanks host{{}, 0};
  for (int rank = 0; rank < group.size; ++rank) {
    if (locations[rank].host != locations[group.rank].host) continue;
    if (rank == group.rank) host.own = static_cast<int>(host.gpus.size());
    host.gpus.emplace_back(locations[rank].gpu.begin(), std::ranges::find(locations[rank].gpu, '\0'));
  }
  return {std::ssize(host.gpus) == group.size, cuda_device, rdma_devices(), why_no_gpu_direct, host};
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
