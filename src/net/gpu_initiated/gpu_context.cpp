#include "net/gpu_initiated/gpu_context.hpp"

#include <algorithm>

#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"

namespace ferry {
namespace {

/// The GPU-initiated transport allocates the windows, so that rows land where the node reads them. If it
/// cannot map a node, it allocates only the wires, and relays copy the rows out.
class GpuTransportNetContext final : public NetworkContext {
 public:
  GpuTransportNetContext(const Group& group, const Site& site) : NetworkContext(site) {
    const std::string name = site.attachment.provider->name();
    agree(group, [&] {
      if (site.settings.gpu_direct != Toggle::kOff) return;
      throw Error(concat("FERRY_GPU_DIRECT is off, but ", name,
                         " writes straight to GPU memory; unset it, or use another transport"));
    });
    if (!site.settings.nics.empty()) {
      log(site.settings, LogLevel::kWarn, site.rank, "FERRY_NICS has no effect, because ", name,
          " chooses its NICs by its own settings");
    }
    gpu_transport_ = site.attachment.provider->open_gpu_transport(group);
    site.device.use_kernels(
        [gpu_transport = gpu_transport_](const Device::Launch& launch) { gpu_transport->launch(launch); });
  }

  std::optional<Windows> map_windows(const Group& group, const std::vector<int>& members,
                                     int64_t bytes) override {
    if (plan_.net.host_staged) return std::nullopt;
    allocate(group, bytes);
    Windows windows{{}, std::vector<int64_t>(members.size(), heap_bytes_)};
    for (const int member : members) windows.mappings.push_back(symmetric_heap_.mappings[member]);
    return windows;
  }

  Totals totals() override {
    GpuTransportTotals sent{};
    if (plan_.net.net_region != nullptr) site_.device.read(&sent, &plan_.net.net_region->totals, sizeof sent);
    return {static_cast<int64_t>(sent.bytes), static_cast<int64_t>(sent.data_writes)};
  }

  int64_t own_bytes() const override { return plan_.net.host_staged ? heap_bytes_ : 0; }

  std::string describe() const override {
    return concat(
        gpu_transport_->describe(), ", posted by the kernels, ",
        plan_.net.host_staged ? "through a copy, because " + why_staged_ : "straight into the window");
  }

 private:
  /// Alike on all ranks, since they allocate alike.
  void choose_memory(const Group& group) override {
    const std::vector<int>& members = nodes_.members(nodes_.node_of(site_.rank));
    const std::vector<uint8_t> mapped = agree(group, [&]() -> uint8_t {
      return std::ranges::all_of(members, [&](int member) { return gpu_transport_->maps(member); }) ? 1 : 0;
    });
    if (const auto lacking = std::ranges::find(mapped, 0); lacking != mapped.end()) {
      why_staged_ = concat("it cannot map the node of rank ", lacking - mapped.begin());
    }
    if (site_.settings.cuda_window != CudaWindow::kAuto) why_staged_ = "FERRY_CUDA_WINDOW is set";
    plan_.net.host_staged = !why_staged_.empty();
  }

  /// Symmetric memory has one size, so every rank gets the most that any needs.
  void allocate(const Group& group, int64_t bytes) {
    heap_bytes_ = std::ranges::max(agree(group, [&] { return bytes; }));
    const int channels = std::ranges::max(agree(group, [&] { return plan_.net.channels; }));
    symmetric_heap_ = gpu_transport_->allocate(group, heap_bytes_, channels);
  }

  void connect(const Group& group, Node& node) override {
    Network& net = plan_.net;
    if (net.host_staged) allocate(group, plan_.net_buffer_bytes);
    const int64_t net_buffer = net.host_staged ? 0 : node.layout.net_buffer_offset();
    net.net_buffer = symmetric_heap_.mappings[site_.rank].get() + net_buffer;
    net.port = symmetric_heap_.port;

    const std::vector<int64_t> wires = agree(group, [&] { return net_buffer; });
    agree(group, [&] {
      ChannelState* state = net.states;
      for (const int peer : nodes_.peers(site_.rank)) {
        const Address address{peer, index_in(nodes_.peers(peer), site_.rank), wires[peer]};
        site_.device.write(&(state++)->gpu_transport.address, &address, sizeof address);
      }
    });
    node.net = net;
    if (!net.host_staged) node.await_readers = symmetric_heap_.await_readers;
  }

  std::shared_ptr<GpuTransport> gpu_transport_;
  GpuTransport::SymmetricHeap symmetric_heap_;
  int64_t heap_bytes_ = 0;
  std::string why_staged_;
};

}  // namespace

std::unique_ptr<NetworkContext> make_gpu_transport_net_context(const Group& group,
                                                               const NetworkContext::Site& site) {
  return std::make_unique<GpuTransportNetContext>(group, site);
}

}  // namespace ferry
