#include "transports/choice.hpp"

#include <algorithm>
#include <array>

#include "platform/agree.hpp"
#include "platform/nic_choice.hpp"
#include "platform/windows.hpp"
#include "transports/plugins.hpp"

namespace ferry {
namespace {

struct Seat {
  std::uint64_t host;
  std::array<char, 32> gpu;
};

using Providers = std::vector<std::shared_ptr<Provider>>;

/// The best of rank 0's that every rank has.
std::shared_ptr<Provider> common_provider(const Group& group, const std::function<Providers()>& find) {
  Providers mine;
  const std::vector<std::string> lists = agree_on_bytes(group, [&] {
    mine = find();
    std::string names;
    for (const auto& provider : mine) names += provider->name() + ' ';
    return names;
  });
  std::istringstream candidates(lists[0]);
  size_t lacking = 0;
  for (std::string name; candidates >> name;) {
    const auto lacks = [&](const std::string& list) {
      return (' ' + list).find(' ' + name + ' ') == list.npos;
    };
    lacking = std::find_if(lists.begin(), lists.end(), lacks) - lists.begin();
    if (lacking < lists.size()) continue;
    return *std::find_if(mine.begin(), mine.end(),
                         [&](const auto& provider) { return provider->name() == name; });
  }
  throw SetupError(concat("no provider is on every rank: rank 0 has [ ", lists[0], "] and rank ", lacking,
                          " has [ ", lists[lacking], "]; install the same network software on all hosts"));
}

std::vector<Nic> choose_nics(const Provider& provider, const std::vector<Seat>& seats, int rank,
                             const Settings& settings) {
  std::vector<std::string> gpus;
  int local_rank = 0;
  for (int other = 0; other < static_cast<int>(seats.size()); ++other) {
    if (other == rank) local_rank = static_cast<int>(gpus.size());
    if (seats[other].host == seats[rank].host) gpus.emplace_back(seats[other].gpu.data());
  }
  const std::vector<Nic> all = provider.nics();
  std::vector<int> rails{0};
  if (!settings.nics.empty()) {
    rails = named_nics(settings.nics, local_rank, all);
  } else if (all.size() > 1) {
    rails = assign_nics(Topology::of_this_machine(), gpus, all)[local_rank];
  }
  std::vector<Nic> nics(rails.size());
  std::transform(rails.begin(), rails.end(), nics.begin(), [&](int index) { return all[index]; });
  return nics;
}

}  // namespace

TransportName TransportName::parse(const std::string& text, const char* origin) {
  const std::string plugin = "libfabric";
  if (text == "auto" || text == plugin) return {plugin, ""};
  if (text.starts_with(plugin + ':') && text.size() > plugin.size() + 1) {
    return {plugin, text.substr(plugin.size() + 1)};
  }
  reject(origin, " is \"", text,
         R"("; use "auto", "libfabric", or "libfabric:PROVIDER" such as "libfabric:efa")");
}

Providers providers_in_plugin(const std::string& plugin, const ProviderQuery& query) {
  return load_plugin(plugin).providers(query);
}

std::string Attachment::describe() const {
  std::string names;
  for (const Nic& nic : nics) names += (names.empty() ? "" : ", ") + nic.name;
  return concat(provider->name(), " (", names, ")");
}

Attachment attach(const Group& group, const TransportName& name, const FindProviders& find,
                  const std::string& gpu, int cuda_device, const Settings& settings) {
  const std::vector<Seat> seats = agree(group, [&] {
    Seat seat{host_id(), {}};
    gpu.copy(seat.gpu.data(), seat.gpu.size() - 1);
    return seat;
  });
  const bool one_host =
      std::all_of(seats.begin(), seats.end(), [&](const Seat& seat) { return seat.host == seats[0].host; });
  Attachment attachment;
  attachment.provider = common_provider(group, [&] {
    return find(name.plugin, {name.provider, one_host, cuda_device});
  });
  agree(group, [&] { attachment.nics = choose_nics(*attachment.provider, seats, group.rank, settings); });
  return attachment;
}

}  // namespace ferry
