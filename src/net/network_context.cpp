#include "net/network_context.hpp"

#include "common/log.hpp"
#include "net/gpu_initiated/gpu_context.hpp"
#include "net/proxy/proxy_context.hpp"
#include "bootstrap/agree.hpp"

namespace ferry {
namespace {

std::unique_ptr<Cluster> chart(const Nodes& nodes, int rank) {
  const int home = nodes.node_of(rank);
  auto cluster = std::make_unique<Cluster>();
  int16_t position = 0;
  for (const int member : nodes.by_position(rank)) {
    cluster->rank_at[position] = static_cast<int16_t>(member);
    cluster->position_of[member] = position++;
  }

  const std::vector<int> peers = nodes.peers(rank);
  const auto peer = [&](int other) {
    const int node = nodes.node_of(other);
    return Peer{cluster->position_of[other], static_cast<int16_t>(index_in(peers, other)),
                cluster->position_of[nodes.members(node)[0]], static_cast<int16_t>(nodes.size(node))};
  };
  const std::vector<int> others = nodes.others(rank);
  for (size_t i = 0; i < others.size(); ++i) cluster->relays[i] = peer(nodes.relay(rank, others[i]));
  for (const int host : nodes.present(home)) {
    int16_t berth = 0;
    for (const int guest : nodes.guests(host)) {
      if (host == rank) cluster->guests[berth] = peer(guest);
      cluster->strangers[cluster->position_of[guest]] = {
          cluster->position_of[host], berth++, static_cast<int16_t>(index_in(others, nodes.node_of(guest)))};
    }
  }
  return cluster;
}

}  // namespace

std::unique_ptr<Gateway> Gateway::make(const Group& group, const Config& config, const Settings& settings,
                                       Device& device, const TransportName& transport,
                                       const FindProviders& find) {
  const Device::NetworkTraits traits = device.network_traits();
  const Site site{group.rank, config,
                  settings,   device,
                  traits,     attach(group, transport, find, traits.pci, traits.cuda_device, settings)};
  return site.attachment.provider->posts_from_kernels() ? make_courier_gateway(group, site)
                                                        : make_proxy_gateway(site);
}

void Gateway::fit(const Group& group, const Nodes& nodes, WindowLayout& layout) {
  nodes_ = nodes;
  plan_ = plan_harbour(nodes_, site_.rank, layout, site_.config.message_bytes);
  choose_memory(group);
  layout.harbour_bytes = plan_.harbour_bytes;
  layout.wire_bytes = plan_.net.staged ? 0 : plan_.wire_bytes;
}

void Gateway::open(const Group& group, Node& node) {
  Network& net = plan_.net;
  agree(group, [&] {
    std::byte* harbour = node.windows[node.rank] + node.layout.harbour_offset();
    net.harbour = at_offset<Harbour>(harbour, 0);
    net.states = at_offset<ChannelState>(harbour, plan_.states_offset);
    site_.device.write(&net.harbour->cluster, chart(nodes_, site_.rank).get(), sizeof(Cluster));
  });
  connect(group, node);
  const int home = nodes_.node_of(site_.rank);
  log(site_.settings, LogLevel::kInfo, site_.rank, "node ", home, " of ", nodes_.count(), ", with ",
      name_ranks(nodes_.present(home)), "; ", describe(), "; messages of ", net.chunk_bytes,
      " bytes, and parcels of ", net.layout.message_bytes);
}

}  // namespace ferry
