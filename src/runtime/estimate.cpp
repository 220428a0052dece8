#include "runtime/estimate.hpp"

#include <unistd.h>

#include <map>
#include <tuple>
#include <utility>

#include "backend/cpu/cpu_device.hpp"
#include "common/text.hpp"
#include "net/network_region.hpp"
#include "runtime/formats.hpp"
#include "runtime/sizing.hpp"

namespace ferry {
namespace {

/// The driver's granularity of allocation on every GPU from Ampere on.
constexpr int64_t kGpuPageBytes = 2 << 20;

Nodes imagine_nodes(const Workload& workload) {
  require_range("ranks", workload.sizing.ranks, 1, kMaxRanks);
  require_range("ranks_per_node", workload.ranks_per_node, 1, kMaxNodeRanks);
  return {Islands{std::vector<int>(workload.sizing.ranks), ""}, static_cast<int>(workload.ranks_per_node)};
}

Footprint footprint_of(const Workload& workload, const Node& node, int64_t net_buffer_bytes) {
  Footprint footprint;
  footprint.window_bytes =
      round_up(node.layout.total_bytes(), workload.on_cpu ? sysconf(_SC_PAGESIZE) : kGpuPageBytes);
  if (node.across())
    footprint.host_bytes += int64_t{sizeof(ProxyFifo)} + (workload.staged ? net_buffer_bytes : 0);
  footprint.registered_bytes = net_buffer_bytes;
  return footprint;
}

void imagine_calls(const Workload& workload, Estimate::Rank& rank) {
  // With no rows, the checks want no pointers.
  DispatchArgs args;
  args.x.columns = workload.sizing.hidden;
  args.routing.topk = workload.sizing.topk;
  args.routing.num_experts = workload.sizing.num_experts;
  args.layout = workload.layout;
  args.quantize = workload.quantize;
  if (workload.has_capacity) args.capacity = 0;

  DispatchCall& dispatch = rank.dispatch;
  check_fields(args, dispatch);
  dispatch.plan.route.shape = check_routing(args, rank.node);
  dispatch.plan.route.tokens = static_cast<int32_t>(workload.tokens);
  fit_dispatch(rank.node, dispatch);
  dispatch.has_packet = workload.has_capacity && makes_packet(rank.node, dispatch);

  CombineCall& combine = rank.combine;
  combine.route = dispatch.plan.route;
  combine.row_bytes = check_rows("y", args.x).bytes;
  fit_combine(rank.node, workload.rank_partials && rank.node.across(), combine);
}

}  // namespace

Estimate::Estimate(const Workload& workload)
    : workload_(workload),
      nodes_(imagine_nodes(workload)),
      ranks_(nodes_.ranks()),
      to_ranks_(nodes_.ranks(), std::vector<Load>(nodes_.ranks())),
      to_nodes_(nodes_.ranks(), std::vector<Load>(nodes_.count())) {
  require_range("tokens", workload.tokens, 1, kMaxTokens);
  const WindowLayout layout = WindowLayout::within(window_bytes_for(workload.sizing), 0);
  const int64_t message_bytes = message_bytes_for(workload.sizing);
  const CpuDevice cpu{Settings{}};
  // A network region takes a pass over the group for each rank of the node, and most of a node's are alike.
  std::map<std::tuple<int, size_t, size_t>, NetworkRegionPlan> net_regions;

  for (int index = 0; index < nodes_.ranks(); ++index) {
    Rank& rank = ranks_[index];
    Node& node = rank.node;
    const int home = nodes_.node_of(index);
    node.rank = nodes_.index_of(index);
    node.ranks = nodes_.size(home);
    node.group_rank = index;
    node.group_ranks = nodes_.ranks();
    node.push = workload.push;
    node.layout = layout;
    rank.remote_sources = nodes_.remote_sources(index);

    const auto [entry, is_new] =
        net_regions.try_emplace({home, rank.remote_sources.size(), nodes_.peers(index).size()});
    NetworkRegionPlan& net_region = entry->second;
    if (is_new && node.across()) net_region = plan_net_region(nodes_, index, layout, message_bytes);
    node.net = net_region.net;
    node.layout.net_region_bytes = net_region.net_region_bytes;
    node.layout.net_buffer_bytes = workload.staged ? 0 : net_region.net_buffer_bytes;
    rank.footprint = footprint_of(workload, node, net_region.net_buffer_bytes);

    imagine_calls(workload, rank);
    if (workload.on_cpu) {
      rank.dispatch.ring.depth = cpu.ring_depth_to_use(rank.dispatch.ring);
      rank.combine.ring.depth = cpu.ring_depth_to_use(rank.combine.ring);
    }
    rank.combine.slice_tokens = slice_tokens(node, rank.combine);
  }
}

void Estimate::route(int source, std::span<const int64_t> ids) {
  require_range("source", source, 0, nodes_.ranks() - 1);
  const Rank& sender = ranks_[source];
  const Shape& shape = sender.combine.route.shape;
  const int32_t tokens = sender.combine.route.tokens;
  if (std::ssize(ids) != int64_t{tokens} * shape.num_topk) {
    reject("ids has ", ids.size(), " entries; pass ", shape.num_topk, " for each of ", tokens, " tokens");
  }

  std::vector<Load> to_ranks(nodes_.ranks());
  std::vector<Load> to_nodes(nodes_.count());
  std::vector<int32_t> last_to_rank(nodes_.ranks(), -1);
  std::vector<int32_t> last_to_node(nodes_.count(), -1);
  for (int32_t token = 0; token < tokens; ++token) {
    const auto add = [&](Load& load, int32_t& last_token) {
      ++load.topk_entries;
      if (std::exchange(last_token, token) == token) return;
      ++load.tokens;
      load.handed_on += token + sender.dispatch.ring.depth < tokens ? 1 : 0;
      load.lapped += token >= sender.combine.ring.depth ? 1 : 0;
    };
    for (const int64_t id : ids.subspan(int64_t{token} * shape.num_topk, shape.num_topk)) {
      if (id == -1) continue;
      require_range("an expert id", id, -1, shape.experts - 1);
      const int32_t rank = shape.rank_of(static_cast<int32_t>(id));
      add(to_ranks[rank], last_to_rank[rank]);
      add(to_nodes[nodes_.node_of(rank)], last_to_node[nodes_.node_of(rank)]);
    }
  }
  to_ranks_[source] = std::move(to_ranks);
  to_nodes_[source] = std::move(to_nodes);
}

}  // namespace ferry
