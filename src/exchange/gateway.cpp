#include "exchange/gateway.hpp"

#include <algorithm>

#include "core/log.hpp"
#include "exchange/harbour.hpp"
#include "platform/affinity.hpp"
#include "platform/agree.hpp"
#include "transports/plain_writes.hpp"

namespace ferry {
namespace {

std::unique_ptr<Cluster> chart(const Nodes& nodes, int rank) {
  const int home = nodes.node_of(rank);
  std::vector<int> order{home};
  for (int node = 0; node < nodes.count(); ++node) {
    if (node != home) order.push_back(node);
  }
  auto cluster = std::make_unique<Cluster>();
  int16_t position = 0;
  for (const int node : order) {
    for (const int member : nodes.members(node)) {
      cluster->rank_at[position] = static_cast<int16_t>(member);
      cluster->position_of[member] = position++;
    }
  }

  const std::vector<int> peers = nodes.peers(rank);
  const auto peer = [&](int other) {
    const int node = nodes.node_of(other);
    return Peer{cluster->position_of[other], static_cast<int16_t>(index_in(peers, other)),
                cluster->position_of[nodes.members(node)[0]], static_cast<int16_t>(nodes.size(node))};
  };
  for (size_t i = 1; i < order.size(); ++i) cluster->relays[i - 1] = peer(nodes.relay(rank, order[i]));
  for (const int host : nodes.members(home)) {
    int16_t berth = 0;
    for (const int guest : nodes.guests(host)) {
      if (host == rank) cluster->guests[berth] = peer(guest);
      const int node = nodes.node_of(guest);
      cluster->strangers[cluster->position_of[guest]] = {cluster->position_of[host], berth++,
                                                         static_cast<int16_t>(node < home ? node : node - 1)};
    }
  }
  return cluster;
}

/// Empty if no NIC has a known place, which spares reading the topology.
std::vector<int> cpus_near(const std::vector<Nic>& nics) {
  std::vector<std::string> addresses;
  for (const Nic& nic : nics) {
    if (!nic.pci.empty()) addresses.push_back(nic.pci);
  }
  if (addresses.empty()) return {};
  return proxy_cpus(Topology::of_this_machine(), addresses, allowed_cpus());
}

}  // namespace

Gateway::Gateway(const Group& group, const Config& config, const Settings& settings, Nodes nodes,
                 Device& device, const TransportName& transport, const FindProviders& find,
                 WindowLayout& layout)
    : rank_(group.rank),
      timeout_seconds_(config.timeout_seconds),
      settings_(settings),
      nodes_(std::move(nodes)),
      device_(device),
      traits_(device.network_traits()),
      attachment_(attach(group, transport, find, traits_.pci, traits_.cuda_device, settings)) {
  const HarbourPlan plan = plan_harbour(nodes_, rank_, layout, config.message_bytes);
  net_ = plan.net;
  wire_bytes_ = plan.wire_bytes;
  states_offset_ = plan.states_offset;
  agree(group, [&] { choose_memory(); });
  layout.harbour_bytes = plan.harbour_bytes;
  layout.wire_bytes = net_.staged ? 0 : wire_bytes_;
}

void Gateway::choose_memory() {
  why_staged_ = traits_.obstacle;
  for (const Nic& nic : attachment_.nics) {
    if (traits_.cuda_device >= 0 && !nic.device_memory) {
      why_staged_ = concat(attachment_.provider->name(), " cannot register GPU memory on ", nic.name);
    }
  }
  if (settings_.gpu_direct == Wish::kOff) why_staged_ = "FERRY_GPU_DIRECT is off";
  net_.staged = !why_staged_.empty();
  if (net_.staged && settings_.gpu_direct == Wish::kOn) {
    throw Error(concat("FERRY_GPU_DIRECT is on, but ", why_staged_, "; unset it to go through host memory"));
  }
}

Rails Gateway::open_wire(const Node& node) {
  if (!net_.staged) {
    net_.wire = node.windows[node.rank] + node.layout.wire_offset();
    dmabuf_ = device_.export_to_nics(net_.wire, wire_bytes_);
    try {
      return open_rails(attachment_, {net_.wire, wire_bytes_, traits_.cuda_device, dmabuf_.get()},
                        net_.layout, net_.channels);
    } catch (const Error& error) {
      // A provider can claim GPU memory on a host whose drivers then refuse it.
      if (traits_.cuda_device < 0 || settings_.gpu_direct == Wish::kOn) throw;
      why_staged_ = error.what();
      net_.staged = true;
      log(settings_, LogLevel::kWarn, rank_, "rows will pass through host memory, because ", why_staged_);
    }
  }
  host_wire_ = device_.allocate_host(wire_bytes_);
  net_.wire = static_cast<std::byte*>(host_wire_.get());
  return open_rails(attachment_, {net_.wire, wire_bytes_}, net_.layout, net_.channels);
}

void Gateway::open(const Group& group, Node& node) {
  Rails rails;
  agree(group, [&] {
    net_.harbour = at_offset<Harbour>(node.windows[node.rank], node.layout.harbour_offset());
    net_.states =
        at_offset<ChannelState>(node.windows[node.rank], node.layout.harbour_offset() + states_offset_);
    device_.write(&net_.harbour->cluster, chart(nodes_, rank_).get(), sizeof(Cluster));
    board_ = device_.allocate_host(sizeof(Board));
    net_.board = static_cast<Board*>(board_.get());
    rails = open_wire(node);
  });
  Links links = connect_rails(group, nodes_, std::move(rails));
  node.net = net_;

  ProxyHabits habits{traits_.spin, traits_.longest_nap};
  if (!net_.staged) habits.flush = [this] { device_.flush_arrivals(); };
  habits.wake = [this, &node] { device_.wake(node); };
  agree(group, [&] {
    habits.cpus = cpus_near(attachment_.nics);
    proxy_ = std::make_unique<Proxy>(rank_, group.size, std::move(links), net_.layout, *net_.board,
                                     *node.report, habits);
    try {
      proxy_->await_greetings(timeout_seconds_);
    } catch (const Error& error) {
      throw Error(
          concat(error.what(), " over ", attachment_.describe(), "; name NICs that can in FERRY_NICS"));
    }
  });
  log(settings_, LogLevel::kInfo, rank_, "node ", net_.nodes_before, " of ", nodes_.count(), ", with ",
      name_ranks(nodes_.members(net_.nodes_before)), "; ", describe(), net_.staged ? ", because " : "",
      why_staged_, "; messages of ", net_.chunk_bytes, " bytes, and parcels of ", net_.layout.message_bytes);
}

std::string Gateway::describe() const {
  return concat(attachment_.describe(), net_.staged ? ", through host memory" : ", straight into the window");
}

double Gateway::plain_write_rate(const Group& group, int64_t bytes) {
  const WireLayout layout{net_.chunk_bytes};
  const int64_t size = round_up(layout.start_of(net_.channels), WindowLayout::kPageBytes);
  Buffer memory;
  Rails rails;
  agree(group, [&] {
    memory = device_.allocate_host(size);
    // Untouched pages would all be the one page of zeros, which never leaves the cache.
    std::memset(memory.get(), 1, size);
    rails = open_rails(attachment_, {static_cast<std::byte*>(memory.get()), size}, layout, net_.channels);
  });
  Links links = connect_rails(group, nodes_, std::move(rails));
  const auto messages = static_cast<int>(ceil_div(bytes, layout.message_bytes * net_.relays));
  const std::vector<double> seconds =
      agree(group, [&] { return time_plain_writes(links, layout, messages, timeout_seconds_); });
  return static_cast<double>(layout.message_bytes * messages * net_.channels) /
         *std::max_element(seconds.begin(), seconds.end());
}

}  // namespace ferry
