#include "runtime/estimate.hpp"

#include <unistd.h>

#include <map>
#include <tuple>
#include <utility>

#include "backend/device.hpp"
#include "common/text.hpp"
#include "net/network_region.hpp"
#include "runtime/formats.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

/// The driver's granularity of allocation on every GPU from Ampere on.
constexpr int64_t kGpuPageBytes = 2 << 20;
/// An expert id and its weight.
constexpr int64_t kTopkEntryPayloadBytes = sizeof(int32_t) + sizeof(float);

Nodes nodes_of(const Workload& workload) {
  require_range("ranks", workload.sizing.ranks, 1, kMaxRanks);
  require_range("ranks_per_node", workload.ranks_per_node, 1, kMaxNodeRanks);
  return {Cliques{std::vector<int>(workload.sizing.ranks), ""}, static_cast<int>(workload.ranks_per_node)};
}

Footprint footprint_of(const Workload& workload, const Node& node, const NetworkRegionPlan& plan) {
  const int64_t page_bytes = workload.on_cpu ? sysconf(_SC_PAGESIZE) : kGpuPageBytes;
  Footprint footprint;
  footprint.window_bytes = round_up(node.layout.total_bytes(), page_bytes);
  if (node.across()) {
    footprint.window_bytes += round_up(plan.message_memory_bytes(), page_bytes);
    footprint.host_bytes = int64_t{sizeof(ProxyFifo)} + (workload.host_staged ? plan.net_buffer_bytes : 0);
  }
  footprint.registered_bytes = plan.net_buffer_bytes;
  return footprint;
}

/// `copier` is whichever of the two ranks makes the copy.
void add_link_traffic(CallTraffic& traffic, int from, int to, int copier, int64_t bytes) {
  if (from == to) return;
  traffic.ranks[copier].link_bytes += bytes;
  traffic.ranks[from].link_out += bytes;
  traffic.ranks[to].link_in += bytes;
}

void add_net_traffic(CallTraffic& traffic, int from, int to, int64_t bytes, int64_t messages) {
  traffic.ranks[from].net_bytes_sent += bytes;
  traffic.ranks[from].messages += messages;
  traffic.ranks[to].net_bytes_received += bytes;
  traffic.ranks[to].credit_bytes += messages * NetBufferLayout::kSignalBytes;
}

/// The rank of `node` whose window holds the tokens of `source`: the source itself, or its relay there.
int holder_of(const Nodes& nodes, int source, int node) {
  return nodes.node_of(source) == node ? source : nodes.relay(source, node);
}

}  // namespace

Estimate::Estimate(const Workload& workload)
    : workload_(workload),
      nodes_(nodes_of(workload)),
      to_ranks_(nodes_.ranks(), std::vector<Load>(nodes_.ranks())),
      to_nodes_(nodes_.ranks(), std::vector<Load>(nodes_.count())) {
  require_range("tokens", workload.tokens, 1, kMaxTokens);
  const Config config{.window_bytes = window_bytes_for(workload.sizing), .low_latency = workload.sizing};
  const LowLatencySizes sizes = low_latency_sizes(config, nodes_, workload.push);
  const bool local_pass = workload.local_pass && !workload.on_cpu && !workload.push && nodes_.count() == 1 &&
                          nodes_.ranks() > 1 && is_for_large_batches(config);
  const WindowLayout layout = layout_for(config, sizes, local_pass);
  const int64_t message_bytes = message_bytes_for(workload.sizing);
  // Sizing a network region takes a pass over the group for each rank of the node. Most ranks of a node have
  // the same region, so each distinct one is sized once.
  std::map<std::tuple<int, size_t, size_t>, NetworkRegionPlan> net_regions;

  for (int rank = 0; rank < nodes_.ranks(); ++rank) {
    const int home = nodes_.node_of(rank);
    Node node;
    node.rank = nodes_.index_of(rank);
    node.ranks = nodes_.size(home);
    node.group_rank = rank;
    node.group_ranks = nodes_.ranks();
    node.push = workload.push;
    node.sized_tokens = sizes.tokens;
    node.layout = layout;

    const auto [entry, is_new] =
        net_regions.try_emplace({home, nodes_.remote_sources(rank).size(), nodes_.peers(rank).size()});
    NetworkRegionPlan& net_region = entry->second;
    if (is_new && node.across()) net_region = plan_net_region(nodes_, rank, layout, message_bytes, sizes);
    node.net = net_region.net;
    net_region.connections.host_staged = workload.host_staged;
    node.layout.net_region_bytes = node.across() ? NetworkRegionPlan::kRegionBytes : 0;
    footprints_.push_back(footprint_of(workload, node, net_region));
    size_calls(node);
  }
}

/// Checks and sizes both calls as a real rank would. Only this method reads the kernels' arguments.
void Estimate::size_calls(const Node& node) {
  const auto tokens = static_cast<int32_t>(workload_.tokens);
  // The arguments have no rows, so that the checks ask for no pointers.
  DispatchArgs args;
  args.x.columns = workload_.sizing.hidden;
  args.routing.topk = workload_.sizing.topk;
  args.routing.num_experts = workload_.sizing.num_experts;
  args.layout = workload_.layout;
  args.quantize = workload_.quantize;

  DispatchCall dispatch;
  check_fields(args, dispatch);
  dispatch.plan.route.shape = check_routing(args, node);
  dispatch.plan.route.tokens = tokens;
  fit_dispatch(node, dispatch);
  dispatch_.row_bytes = dispatch.fields[0].bytes + dispatch.fields[1].bytes;
  dispatch_.low_latency &= workload_.has_capacity && makes_packet(node, dispatch);
  pushes_rounds_ = dispatch.buffer.pushed;
  local_pass_ = dispatch.buffer.has_local_pass();

  CombineCall combine;
  combine.route = dispatch.plan.route;
  combine.row_bytes = combine_.row_bytes = check_rows("y", args.x).bytes;
  fit_combine(node, workload_.rank_partials, false, combine);
  combine_.low_latency &= combine.may_be_low_latency();

  if (!node.across()) return;
  dispatch_.messages = dispatch.message_for(tokens).chunks.count(tokens);
  combine_.messages = combine.message.chunks.count(tokens);
  if (!combine_.low_latency) return;
  const int32_t length = node.net.max_node_ranks * tokens;
  const Chunks chunks = combine.packets.chunks(tokens, length);
  const int64_t room = node.net.layout.message_bytes - RowMessage::head_bytes(chunks.length(length, 0));
  packet_messages_ = chunks.count(length);
  max_packet_partials_ = packet_messages_ * (room / combine.message.record_bytes);
}

void Estimate::route(int source, std::span<const int64_t> ids) {
  require_range("source", source, 0, nodes_.ranks() - 1);
  const int64_t topk = workload_.sizing.topk;
  const int64_t experts = workload_.sizing.num_experts;
  if (std::ssize(ids) != workload_.tokens * topk) {
    reject("ids has ", ids.size(), " entries; pass ", topk, " for each of ", workload_.tokens, " tokens");
  }

  const Shape shape = Shape::make(nodes_.ranks(), static_cast<int32_t>(experts), static_cast<int32_t>(topk),
                                  false, workload_.layout);
  std::vector<Load> to_ranks(nodes_.ranks());
  std::vector<Load> to_nodes(nodes_.count());
  std::vector<int32_t> last_to_rank(nodes_.ranks(), -1);
  std::vector<int32_t> last_to_node(nodes_.count(), -1);
  for (int32_t token = 0; token < workload_.tokens; ++token) {
    // A token goes to a rank or a node once, however many of its experts are there.
    const auto add = [&](Load& load, int32_t& last_token) {
      ++load.topk_entries;
      if (std::exchange(last_token, token) != token) ++load.tokens;
    };
    for (const int64_t id : ids.subspan(token * topk, topk)) {
      if (id == -1) continue;
      require_range("an expert id", id, -1, experts - 1);
      const int32_t rank = shape.rank_of(static_cast<int32_t>(id));
      add(to_ranks[rank], last_to_rank[rank]);
      add(to_nodes[nodes_.node_of(rank)], last_to_node[nodes_.node_of(rank)]);
    }
  }
  to_ranks_[source] = std::move(to_ranks);
  to_nodes_[source] = std::move(to_nodes);
}

/// A token crosses the network once to each node that takes it, and then a link once to each such rank.
CallTraffic Estimate::dispatch() const {
  CallTraffic traffic{dispatch_.low_latency, std::vector<RankTraffic>(nodes_.ranks())};
  const auto bytes_of = [&](const Load& load) {
    return load.tokens * dispatch_.row_bytes + load.topk_entries * kTopkEntryPayloadBytes;
  };
  for (int source = 0; source < nodes_.ranks(); ++source) {
    for (int node = 0; node < nodes_.count(); ++node) {
      const int holder = holder_of(nodes_, source, node);
      if (holder != source) {
        add_net_traffic(traffic, source, holder, bytes_of(to_nodes_[source][node]),
                        traffic.low_latency ? 1 : dispatch_.messages);
      }
      const bool pushes = holder == source && (traffic.low_latency ? workload_.push : pushes_rounds_);
      for (const int rank : nodes_.members(node)) {
        const Load& load = to_ranks_[source][rank];
        add_link_traffic(traffic, holder, rank, pushes ? source : rank, bytes_of({load.tokens, 0}));
        // Planning always reads the top-k entries where they lie.
        add_link_traffic(traffic, holder, rank, pushes && traffic.low_latency ? source : rank,
                         bytes_of({0, load.topk_entries}));
      }
    }
  }
  return traffic;
}

/// Each rank returns one partial sum for each token that it took. In high-throughput mode the relay adds up
/// those of its node before they cross the network. In low-latency mode each rank sends its own.
CallTraffic Estimate::combine() const {
  CallTraffic traffic{combine_.low_latency && partials_fit_packets(),
                      std::vector<RankTraffic>(nodes_.ranks())};
  for (int source = 0; source < nodes_.ranks(); ++source) {
    for (int node = 0; node < nodes_.count(); ++node) {
      const int holder = holder_of(nodes_, source, node);
      if (holder != source && traffic.low_latency) {
        // Here `source` stands for the experts' rank, which sends one packet to each other node.
        add_net_traffic(traffic, source, holder, partials_for_node(source, node) * combine_.row_bytes,
                        packet_messages_);
        continue;
      }
      for (const int rank : nodes_.members(node)) {
        add_link_traffic(traffic, rank, holder, local_pass_ && !traffic.low_latency ? holder : rank,
                         to_ranks_[source][rank].tokens * combine_.row_bytes);
      }
      if (holder == source) continue;
      add_net_traffic(traffic, holder, source, to_nodes_[source][node].tokens * combine_.row_bytes,
                      combine_.messages);
    }
  }
  return traffic;
}

/// The tokens that `rank` took from the ranks of `node`.
int64_t Estimate::partials_for_node(int rank, int node) const {
  int64_t partials = 0;
  for (const int source : nodes_.members(node)) partials += to_ranks_[source][rank].tokens;
  return partials;
}

/// If one rank has too many partials for a packet, all ranks fall back to high-throughput mode.
bool Estimate::partials_fit_packets() const {
  for (int rank = 0; rank < nodes_.ranks(); ++rank) {
    for (const int node : nodes_.others(rank)) {
      if (partials_for_node(rank, node) > max_packet_partials_) return false;
    }
  }
  return true;
}

}  // namespace ferry
