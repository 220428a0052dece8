#include "net/transport_matching.hpp"

#include <map>
#include <tuple>

#include "bootstrap/agree.hpp"

namespace ferry {

GroupLayout::Transport identify(const SelectedTransport& transport, bool one_host) {
  return {transport.provider->name(), !transport.nics.empty() && transport.nics[0].rdma, one_host};
}

FindProviders remembering(FindProviders find) {
  using Found = std::map<std::tuple<std::string, std::string, bool>, std::vector<std::shared_ptr<Provider>>>;
  return [find = std::move(find), found = std::make_shared<Found>()](const std::string& plugin,
                                                                     const ProviderQuery& query) {
    auto& providers = (*found)[{plugin, query.name, query.one_host}];
    if (providers.empty()) providers = find(plugin, query);
    return providers;
  };
}

Candidate match_transport(const GroupLayout::Transport& wanted, const TransportName& name,
                          const FindProviders& find, Capabilities here, const Settings& settings) {
  here.one_host = wanted.one_host;
  std::vector<std::string> found;
  for (const std::string& plugin : name.plugins()) {
    try {
      for (const Candidate& candidate :
           find_candidates(group_of_one(0, 1), {plugin, name.provider}, find, here, settings)) {
        if (wanted.provider.empty() || identify(candidate.transport, here.one_host) == wanted) {
          return candidate;
        }
        found.push_back(candidate.describe());
      }
    } catch (const SetupError& error) {
      found.push_back(concat(plugin, ": ", error.cause()));
    }
  }
  throw Error(concat(wanted.provider.empty() ? "the group needs a transport to reach this host"
                                             : concat("the group uses ", wanted.provider,
                                                      wanted.rdma ? " with" : " without", " RDMA"),
                     ", but here ", join(found), "; install the same network software on all hosts"));
}

}  // namespace ferry
