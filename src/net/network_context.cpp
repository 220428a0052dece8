#include "net/network_context.hpp"

#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "net/transport_trial.hpp"

namespace ferry {
namespace {

std::unique_ptr<Cluster> make_cluster(const Nodes& nodes, int rank, const Connections& connections) {
  const int own_node = nodes.node_of(rank);
  auto cluster = std::make_unique<Cluster>();
  cluster->connections = connections;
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
  for (const int relay : nodes.present(own_node)) {
    int16_t staging = 0;
    for (const int remote_source : nodes.remote_sources(relay)) {
      if (relay == rank) cluster->remote_sources[staging] = peer(remote_source);
      cluster->remote_ranks[cluster->position_of[remote_source]] = {
          cluster->position_of[relay], staging++,
          static_cast<int16_t>(index_in(others, nodes.node_of(remote_source)))};
    }
  }
  return cluster;
}

}  // namespace

SelectedTransport NetworkContext::select(const Group& group, const Nodes& nodes, const Config& config,
                                         const Settings& settings, Device& device, const TransportName& name,
                                         const FindProviders& find) {
  const Device::NetworkTraits traits = device.network_traits();
  const Capabilities here =
      find_capabilities(group, traits.pci, traits.cuda_device, traits.unavailable_reason);
  const auto trial = [&](const SelectedTransport& transport) {
    try_transport(group, nodes, device, transport, config.timeout_seconds);
  };
  const Selection selection = select_provider(group, name, find, trial, here, settings);
  if (group.rank == 0) log(settings, LogLevel::kInfo, 0, selection.reason);
  if (!selection.warning.empty()) log(settings, LogLevel::kWarn, group.rank, selection.warning);
  return selection.transport;
}

std::unique_ptr<NetworkContext> NetworkContext::make(const Group& group, const Config& config,
                                                     const Settings& settings, Device& device,
                                                     const SelectedTransport& transport) {
  const Setup setup{group.rank, config, settings, device, device.network_traits(), transport};
  return setup.transport.provider->posts_from_kernels() ? make_gpu_initiated_context(group, setup)
                                                        : make_proxy_context(setup);
}

void NetworkContext::fit(const Group& group, const Nodes& nodes, const LowLatencySizes& sizes,
                         WindowLayout& layout) {
  nodes_ = nodes;
  // All peers of an shm rail share its lock and its queue of answers. One that is killed can block both, and
  // healthy ranks would then look silent too. So there a call fails, and the regrouping opens new rails.
  const bool may_skip = setup_.config.auto_exclude && reopens() && setup_.transport.provider->name() != "shm";
  plan_ = plan_net_region(nodes_, setup_.rank, layout, setup_.config.message_bytes, sizes, may_skip);
  choose_memory(group);
  layout.net_region_bytes = NetworkRegionPlan::kRegionBytes;
  layout.message_memory_bytes = reopens() ? 0 : message_memory_bytes();
}

void NetworkContext::open(const Group& group, Node& node, const std::vector<std::byte*>& message_memory) {
  Network& net = plan_.net;
  Connections& connections = plan_.connections;
  net.net_region = at_offset<NetworkRegion>(node.windows[node.rank], node.layout.net_region_offset());
  std::ranges::copy(message_memory, connections.message_memory);
  connections.states = at_offset<ChannelState>(message_memory[node.rank], plan_.states_offset);
  if (!connections.host_staged) connections.net_buffer = message_memory[node.rank] + plan_.net_buffer_offset;
  connect(group, node);
  agree(group, [&] {
    const std::unique_ptr<Cluster> cluster = make_cluster(nodes_, setup_.rank, connections);
    setup_.device.write(&net.net_region->cluster, cluster.get(), sizeof(Cluster));
  });
  const int own_node = nodes_.node_of(setup_.rank);
  log(setup_.settings, LogLevel::kInfo, setup_.rank, "node ", own_node, " of ", nodes_.count(), ", with ",
      name_ranks(nodes_.present(own_node)), "; ", describe(), "; messages of ", net.chunk_bytes,
      " bytes, and packets of ", net.layout.message_bytes);
}

}  // namespace ferry
