#include "runtime/link_costs.hpp"

#include "bootstrap/agree.hpp"

namespace ferry {
namespace {

constexpr int64_t kProbedBytes = LinkProbeCall::kVectors * sizeof(Vector);

/// Keeps the best of a few runs. The first also pays for cold caches, and any may share the processor.
LinkCosts probe_costs(Device& device, const Node& node, int target, std::byte* memory) {
  constexpr uint32_t kRuns = 3;
  const Buffer report = device.allocate_host(sizeof(LinkProbeResult));
  auto* result = static_cast<LinkProbeResult*>(report.get());
  LinkProbeResult best;
  for (uint32_t run = 0; run < kRuns; ++run) {
    // A rank and its neighbour both write its memory, and neither may take the other's writes for its own.
    const LinkProbeCall call{reinterpret_cast<Vector*>(memory), 1 + node.group_rank * kRuns + run, result};
    device.call(device.own_stream(), [&] { device.probe_link(node, call, device.own_stream()); });
    device.synchronize();
    if (run == 0) best = *result;
    best = {min(best.write_ns, result->write_ns),   min(best.read_ns, result->read_ns),
            min(best.loads_ns, result->loads_ns),   min(best.idle_fences_ns, result->idle_fences_ns),
            min(best.fences_ns, result->fences_ns), best.verified && result->verified};
  }
  const auto rate = [](int64_t ns) { return 1e9 * kProbedBytes / static_cast<double>(max<int64_t>(ns, 1)); };
  return {.target = target,
          .load_ns = static_cast<double>(best.loads_ns) / LinkProbeCall::kLoads,
          .idle_fence_ns = static_cast<double>(best.idle_fences_ns) / LinkProbeCall::kFences,
          .fence_ns = static_cast<double>(best.fences_ns) / LinkProbeCall::kFences,
          .read_rate = rate(best.read_ns),
          .write_rate = rate(best.write_ns),
          .verified = best.verified};
}

}  // namespace

std::vector<LinkCosts> measure_link_costs(RankContext& context, const Group& group) {
  const WindowManager& windows = context.windows.front();
  if (group.size != context.ranks || group.rank != context.rank) {
    reject("group has rank ", group.rank, " of ", group.size, "; pass the exchange's, with rank ",
           context.rank, " of ", context.ranks);
  }
  if (windows.excluded().any()) throw Error("measuring the link takes all ranks; include them first");
  Device& device = *context.device;
  const Node& node = windows.node();
  const std::vector<int>& members = windows.nodes().members(windows.nodes().node_of(context.rank));
  const Windows scratch = device.map_windows(group, members, kProbedBytes, context.config.timeout_seconds);
  std::vector<LinkCosts> costs;
  // The nodes go side by side. The last agreement also keeps each rank's memory until its peers are done.
  for (int turn = 0; turn < windows.nodes().largest(); ++turn) {
    agree(group, [&] {
      if (turn != node.rank) return;
      for (int step = 0; step < min(2, node.ranks); ++step) {
        const int target = (node.rank + step) % node.ranks;
        costs.push_back(probe_costs(device, node, members[target], scratch.mappings[target].get()));
      }
    });
  }
  return costs;
}

}  // namespace ferry
