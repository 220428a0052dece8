#include "support/simulated_device.hpp"

#include <deque>
#include <map>

#include "backend/cpu/cpu_device.hpp"
#include "backend/cpu/shared_memory.hpp"
#include "bootstrap/group_layout.hpp"
#include "kernels/balance/balance.hpp"
#include "kernels/link_probe.hpp"
#include "support/harness.hpp"
#include "support/simulated_endpoint.hpp"
#include "support/simulated_kernels.hpp"
#include "support/simulated_reducer.hpp"

namespace ferry::test {
namespace {

template <class Warp>
struct SimulatedRows {
  Warp& warp;

  static CpuScatter scatter(const DispatchCall& call) {
    return {call, choose_quantize_row(CpuIsa::kPortable)};
  }
  static CpuScatter bulk_scatter(const DispatchCall& call) { return scatter(call); }
  static VectorSum vector_sum() { return {}; }
  SimulatedReducer<Warp> reducer(const CombineCall& call) const { return {warp, call}; }
  SimulatedReducer<Warp> bulk_reducer(const CombineCall& call) const { return reducer(call); }
};

/// Ranks that are threads adopt each other's windows, so that is where this refuses peer access.
class CliqueMemory final : public WindowMemory {
 public:
  explicit CliqueMemory(int clique) : clique_(static_cast<std::byte>(clique)) {}

  Created create(int64_t bytes) override {
    Created created = memory_.create(bytes);
    created.handle.token[0] = clique_;
    return created;
  }
  Mapping open(const WindowHandle& handle, const Descriptor& descriptor) override {
    return memory_.open(handle, descriptor);
  }
  void adopt(const WindowHandle& handle, const Mapping& /*mapping*/) override {
    if (handle.token[0] != clique_) throw Error("no peer access");
  }

 private:
  std::byte clique_;
  SharedMemory memory_;
};

class SimulatedMachine : public CpuDevice {
 public:
  SimulatedMachine(const Settings& settings, Simulation simulation)
      : CpuDevice(settings), simulation_(std::move(simulation)) {}

  Cliques find_cliques(const Group& group, double timeout_seconds) override {
    if (simulation_.before_cliques) simulation_.before_cliques();
    if (simulation_.cliques.empty()) return CpuDevice::find_cliques(group, timeout_seconds);
    CliqueMemory memory(simulation_.cliques[simulation_.rank >= 0 ? simulation_.rank : group.rank]);
    return probe_windows(group, memory, timeout_seconds);
  }

  Connection connect(const Group& group, const Nodes& nodes, const Config& config) override {
    const Connection usual = CpuDevice::connect(group, nodes, config);
    return simulation_.connection ? simulation_.connection(static_cast<int>(nodes.present().size())) : usual;
  }

  bool captured() const override { return simulation_.captured; }

  /// Like a GPU, a simulated warp cannot wake the proxy.
  NetworkTraits network_traits() override {
    NetworkTraits traits = CpuDevice::network_traits();
    if (simulation_.lanes > 0) traits.max_sleep = std::chrono::microseconds(300);
    if (simulation_.host_staged) traits.unavailable_reason = "the test says so";
    return traits;
  }

 private:
  Simulation simulation_;
};

template <int kLanes>
class SimulatedDevice final : public SimulatedMachine {
 public:
  using Warp = SimulatedWarp<kLanes>;

  SimulatedDevice(const Settings& settings, const Simulation& simulation)
      : SimulatedMachine(settings, simulation), random_(simulation.seed) {}

  /// A program captures its graphs again if the nodes change, and only then.
  Connection connect(const Group& group, const Nodes& nodes, const Config& config) override {
    const std::vector<int16_t> before = layout_.node_of;
    layout_.set_nodes(nodes);
    if (layout_.node_of != before) first_nodes_.clear();
    return SimulatedMachine::connect(group, nodes, config);
  }

  void balance(const Node& /*node*/, const BalanceCall& call, Stream /*stream*/) override {
    launch([&](Warp& warp, Tuning /*tuning*/) { run_balance(warp, call); });
  }

  void probe_link(const Node& /*node*/, const LinkProbeCall& call, Stream /*stream*/) override {
    launch([&](Warp& warp, Tuning /*tuning*/) { LinkProbe(warp, call).run(); });
  }

  void plan(const Node& given, const PlanCall& call, Stream /*stream*/) override {
    const Node node = as_captured(given);
    launch([&](Warp& warp, Tuning /*tuning*/) {
      with_scope(node,
                 [&](auto scope) { run_plan<PlanRelay<scope == Scope::kAcross, Warp>>(warp, node, call); });
    });
  }

  void dispatch(const Node& given, const DispatchCall& call, Stream /*stream*/) override {
    const Node node = as_captured(given);
    launch([&](Warp& warp, Tuning tuning) {
      run_simulated(warp, SimulatedRows<Warp>{warp}, node, call, tuning);
    });
  }

  void combine(const Node& given, const CombineCall& call, Stream /*stream*/) override {
    const Node node = as_captured(given);
    launch([&](Warp& warp, Tuning tuning) {
      run_simulated(warp, SimulatedRows<Warp>{warp}, node, call, tuning);
    });
  }

 private:
  int draw(int limit) { return std::uniform_int_distribution(1, limit)(random_); }

  /// The layouts and the network that the first kernel was given, as a graph would keep them through any
  /// regrouping. Only the windows' addresses are new, since a GPU would keep those.
  Node as_captured(const Node& given) {
    const Node& first = first_nodes_.try_emplace(&given, given).first->second;
    Node node = given;
    node.layout = first.layout;
    node.net = first.net;
    if (node.across()) {
      node.net.net_region =
          at_offset<NetworkRegion>(node.windows[node.rank], node.layout.net_region_offset());
    }
    return node;
  }

  void launch(const std::function<void(Warp&, Tuning)>& body) {
    const int num_blocks = draw(3);
    const int warps_per_block = num_blocks < 3 ? draw(2) : 1;
    const Tuning tuning{draw(kLanes), draw(draw(2) == 1 ? 4 : 100), draw(num_blocks), 256, draw(2) - 1,
                        draw(4)};
    std::deque<SimulatedBlock> shared;
    std::vector<std::jthread> threads;
    for (int block_index = 0; block_index < num_blocks; ++block_index) {
      SimulatedBlock& memory = shared.emplace_back(warps_per_block);
      for (int warp_in_block = 0; warp_in_block < warps_per_block; ++warp_in_block) {
        threads.emplace_back([&, block_index, warp_in_block, seed = random_()] {
          const auto warp = std::make_unique<Warp>(memory, warp_in_block, block_index, num_blocks, seed);
          warp->run([&] { body(*warp, tuning); });
        });
      }
    }
  }

  std::mt19937 random_;
  GroupLayout layout_;
  std::map<const Node*, Node> first_nodes_;  ///< For each set of windows.
};

}  // namespace

std::unique_ptr<Device> make_simulated_device(const Settings& settings, const Simulation& simulation) {
  if (simulation.lanes == 0) return std::make_unique<SimulatedMachine>(settings, simulation);
  if (simulation.lanes == 1) return std::make_unique<SimulatedDevice<1>>(settings, simulation);
  // Sanitizers skip the warps, and would take a minute to compile them.
  return std::make_unique<SimulatedDevice<kSanitized ? 1 : 32>>(settings, simulation);
}

}  // namespace ferry::test
