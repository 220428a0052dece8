#include "net/gpu_initiated/gpu_context.hpp"

#include <algorithm>

#include "common/log.hpp"
#include "bootstrap/agree.hpp"
#include "net/gpu_initiated/gpu_transport.hpp"

namespace ferry {
namespace {

/// The courier allocates the windows, so that rows land where the node reads them. If it cannot map a node,
/// it allocates only the wires, and relays copy the rows out.
class CourierGateway final : public Gateway {
 public:
  CourierGateway(const Group& group, const Site& site) : Gateway(site) {
    const std::string name = site.attachment.provider->name();
    agree(group, [&] {
      if (site.settings.gpu_direct != Wish::kOff) return;
      throw Error(concat("FERRY_GPU_DIRECT is off, but ", name,
                         " writes straight to GPU memory; unset it, or use another transport"));
    });
    if (!site.settings.nics.empty()) {
      log(site.settings, LogLevel::kWarn, site.rank, "FERRY_NICS has no effect, because ", name,
          " chooses its NICs by its own settings");
    }
    courier_ = site.attachment.provider->open_courier(group);
    site.device.use_kernels([courier = courier_](const Device::Launch& launch) { courier->launch(launch); });
  }

  std::optional<Windows> map_windows(const Group& group, const std::vector<int>& members,
                                     int64_t bytes) override {
    if (plan_.net.staged) return std::nullopt;
    allocate(group, bytes);
    Windows windows{{}, std::vector<int64_t>(members.size(), depot_bytes_)};
    for (const int member : members) windows.mappings.push_back(depot_.mappings[member]);
    return windows;
  }

  Totals totals() override {
    CourierTotals sent{};
    if (plan_.net.harbour != nullptr) site_.device.read(&sent, &plan_.net.harbour->totals, sizeof sent);
    return {static_cast<int64_t>(sent.bytes), static_cast<int64_t>(sent.data_writes)};
  }

  int64_t own_bytes() const override { return plan_.net.staged ? depot_bytes_ : 0; }

  std::string describe() const override {
    return concat(courier_->describe(), ", posted by the kernels, ",
                  plan_.net.staged ? "through a copy, because " + why_staged_ : "straight into the window");
  }

 private:
  /// Alike on all ranks, since they allocate alike.
  void choose_memory(const Group& group) override {
    const std::vector<int>& members = nodes_.members(nodes_.node_of(site_.rank));
    const std::vector<uint8_t> mapped = agree(group, [&]() -> uint8_t {
      return std::ranges::all_of(members, [&](int member) { return courier_->maps(member); }) ? 1 : 0;
    });
    if (const auto lacking = std::ranges::find(mapped, 0); lacking != mapped.end()) {
      why_staged_ = concat("it cannot map the node of rank ", lacking - mapped.begin());
    }
    if (site_.settings.cuda_window != CudaWindow::kAuto) why_staged_ = "FERRY_CUDA_WINDOW is set";
    plan_.net.staged = !why_staged_.empty();
  }

  /// Symmetric memory has one size, so every rank gets the most that any needs.
  void allocate(const Group& group, int64_t bytes) {
    depot_bytes_ = std::ranges::max(agree(group, [&] { return bytes; }));
    const int channels = std::ranges::max(agree(group, [&] { return plan_.net.channels; }));
    depot_ = courier_->allocate(group, depot_bytes_, channels);
  }

  void connect(const Group& group, Node& node) override {
    Network& net = plan_.net;
    if (net.staged) allocate(group, plan_.wire_bytes);
    const int64_t wire = net.staged ? 0 : node.layout.wire_offset();
    net.wire = depot_.mappings[site_.rank].get() + wire;
    net.port = depot_.port;

    const std::vector<int64_t> wires = agree(group, [&] { return wire; });
    agree(group, [&] {
      ChannelState* state = net.states;
      for (const int peer : nodes_.peers(site_.rank)) {
        const Address address{peer, index_in(nodes_.peers(peer), site_.rank), wires[peer]};
        site_.device.write(&(state++)->courier.address, &address, sizeof address);
      }
    });
    node.net = net;
    if (!net.staged) node.linger = depot_.linger;
  }

  std::shared_ptr<Courier> courier_;
  Courier::Depot depot_;
  int64_t depot_bytes_ = 0;
  std::string why_staged_;
};

}  // namespace

std::unique_ptr<Gateway> make_courier_gateway(const Group& group, const Gateway::Site& site) {
  return std::make_unique<CourierGateway>(group, site);
}

}  // namespace ferry
