// The network context of a GPU-initiated transport, whose writes the kernels post themselves.
#include <algorithm>

#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"
#include "net/network_context.hpp"

namespace ferry {
namespace {

/// The transport allocates the windows from its symmetric heap, so that rows arrive where the node reads
/// them. If it cannot map a whole node, it allocates only the network buffers, and the relays copy the rows
/// out.
class GpuInitiatedContext final : public NetworkContext {
 public:
  GpuInitiatedContext(const Group& group, const Setup& setup) : NetworkContext(setup) {
    const std::string name = setup.transport.provider->name();
    agree(group, [&] {
      if (setup.settings.gpu_direct != Toggle::kOff) return;
      throw Error(concat("FERRY_GPU_DIRECT is off, but ", name,
                         " writes straight to GPU memory; unset it, or use another transport"));
    });
    if (!setup.settings.nics.empty()) {
      log(setup.settings, LogLevel::kWarn, setup.rank, "FERRY_NICS has no effect, because ", name,
          " chooses its NICs by its own settings");
    }
    gpu_transport_ = setup.transport.provider->open_gpu_transport(group);
    setup.device.use_kernels(
        [gpu_transport = gpu_transport_](const Device::Launch& launch) { gpu_transport->launch(launch); });
  }

  std::optional<Windows> map_windows(const Group& group, const std::vector<int>& members,
                                     int64_t bytes) override {
    if (plan_.connections.host_staged) return std::nullopt;
    allocate(group, bytes);
    Windows windows{{}, std::vector<int64_t>(members.size(), heap_bytes_)};
    for (const int member : members) windows.mappings.push_back(heap_.mappings[member]);
    return windows;
  }

  void add_totals(Stats& stats) override {
    GpuTransportTotals sent{};
    if (plan_.net.net_region != nullptr) {
      setup_.device.read(&sent, &plan_.net.net_region->totals, sizeof sent);
    }
    stats.net_bytes_sent += static_cast<int64_t>(sent.bytes);
    stats.net_writes += static_cast<int64_t>(sent.data_writes);
  }

  int64_t own_bytes() const override { return plan_.connections.host_staged ? heap_bytes_ : 0; }

  std::string describe() const override {
    return concat(gpu_transport_->describe(), ", posted by the kernels, ",
                  plan_.connections.host_staged ? "through a copy, because " + why_staged_
                                                : "straight into the window");
  }

 private:
  /// All ranks make the same choice, because they must allocate in the same way.
  void choose_memory(const Group& group) override {
    const std::vector<int>& members = nodes_.members(nodes_.node_of(setup_.rank));
    const std::vector<uint8_t> mapped = agree(group, [&]() -> uint8_t {
      return std::ranges::all_of(members, [&](int member) { return gpu_transport_->maps(member); }) ? 1 : 0;
    });
    if (const auto lacking = std::ranges::find(mapped, 0); lacking != mapped.end()) {
      why_staged_ = concat("it cannot map the node of rank ", lacking - mapped.begin());
    }
    if (setup_.settings.cuda_window != CudaWindow::kAuto) why_staged_ = "FERRY_CUDA_WINDOW is set";
    plan_.connections.host_staged = !why_staged_.empty();
  }

  /// Symmetric memory has the same size everywhere, so every rank gets the most that any rank needs.
  void allocate(const Group& group, int64_t bytes) {
    heap_bytes_ = std::ranges::max(agree(group, [&] { return bytes; }));
    const int channels = std::ranges::max(agree(group, [&] { return plan_.connections.channels; }));
    heap_ = gpu_transport_->allocate(group, heap_bytes_, channels);
  }

  void connect(const Group& group, Node& node) override {
    Network& net = plan_.net;
    Connections& connections = plan_.connections;
    if (connections.host_staged) allocate(group, plan_.net_buffer_bytes);
    const int64_t net_buffer =
        connections.host_staged ? 0 : node.layout.message_memory_offset() + plan_.net_buffer_offset;
    connections.net_buffer = heap_.mappings[setup_.rank].get() + net_buffer;
    net.port = heap_.port;

    const std::vector<int64_t> buffer_offsets = agree(group, [&] { return net_buffer; });
    agree(group, [&] {
      ChannelState* state = connections.states;
      for (const int peer : nodes_.peers(setup_.rank)) {
        const Address address{peer, index_in(nodes_.peers(peer), setup_.rank), buffer_offsets[peer]};
        setup_.device.write(&(state++)->gpu_transport.address, &address, sizeof address);
      }
    });
    node.net = net;
    if (!connections.host_staged) node.await_readers = heap_.await_readers;
  }

  std::shared_ptr<GpuTransport> gpu_transport_;
  GpuTransport::SymmetricHeap heap_;
  int64_t heap_bytes_ = 0;
  std::string why_staged_;
};

}  // namespace

std::unique_ptr<NetworkContext> make_gpu_initiated_context(const Group& group,
                                                           const NetworkContext::Setup& setup) {
  return std::make_unique<GpuInitiatedContext>(group, setup);
}

}  // namespace ferry
