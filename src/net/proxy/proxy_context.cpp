#include "net/proxy/proxy_context.hpp"

#include <algorithm>

#include "common/log.hpp"
#include "bootstrap/affinity.hpp"
#include "bootstrap/agree.hpp"
#include "net/proxy/plain_writes.hpp"
#include "net/proxy/proxy.hpp"

namespace ferry {
namespace {

/// Empty if no NIC has a known place, which spares reading the topology.
std::vector<int> cpus_near(const std::vector<Nic>& nics) {
  std::vector<std::string> addresses;
  for (const Nic& nic : nics) {
    if (!nic.pci.empty()) addresses.push_back(nic.pci);
  }
  if (addresses.empty()) return {};
  return proxy_cpus(Topology::of_this_machine(), addresses, allowed_cpus());
}

class ProxyGateway final : public Gateway {
 public:
  using Gateway::Gateway;

  bool reopens() const override { return true; }

  void close() override {
    earlier_ = totals();
    proxy_.reset();
    dmabuf_ = {};
  }

  Totals totals() override {
    const Proxy::Totals now = proxy_ ? proxy_->totals() : Proxy::Totals{};
    return {earlier_.bytes + now.bytes, earlier_.data_writes + now.data_writes};
  }

  std::string cause() const override { return proxy_ ? proxy_->cause() : ""; }
  int64_t own_bytes() const override { return int64_t{sizeof(Board)} + host_wire_bytes_; }

  std::string describe() const override {
    return concat(site_.attachment.describe(),
                  plan_.net.staged ? ", through host memory" : ", straight into the window");
  }

  double plain_write_rate(const Group& group, int64_t bytes) override {
    const Network& net = plan_.net;
    const WireLayout layout{net.chunk_bytes};
    const int64_t size = round_up(layout.start_of(net.channels), WindowLayout::kPageBytes);
    Buffer memory;
    Rails rails;
    agree(group, [&] {
      memory = site_.device.allocate_host(size);
      // Untouched pages would all be the one page of zeros, which never leaves the cache.
      std::memset(memory.get(), 1, size);
      rails =
          open_rails(site_.attachment, {static_cast<std::byte*>(memory.get()), size}, layout, net.channels);
    });
    Links links = connect_rails(group, nodes_, std::move(rails));
    const auto messages = static_cast<int>(ceil_div(bytes, layout.message_bytes * net.relays));
    const std::vector<double> seconds = agree(
        group, [&] { return time_plain_writes(links, layout, messages, site_.config.timeout_seconds); });
    return static_cast<double>(layout.message_bytes * messages * net.channels) /
           *std::max_element(seconds.begin(), seconds.end());
  }

 private:
  void choose_memory(const Group& group) override {
    agree(group, [&] {
      std::string obstacle = site_.traits.obstacle;
      for (const Nic& nic : site_.attachment.nics) {
        if (site_.traits.cuda_device >= 0 && !nic.device_memory) {
          obstacle = concat(site_.attachment.provider->name(), " cannot register GPU memory on ", nic.name);
        }
      }
      if (site_.settings.gpu_direct == Wish::kOff) obstacle = "FERRY_GPU_DIRECT is off";
      if (obstacle.empty()) return;
      if (site_.settings.gpu_direct == Wish::kOn) {
        throw Error(concat("FERRY_GPU_DIRECT is on, but ", obstacle, "; unset it to go through host memory"));
      }
      stage(LogLevel::kInfo, obstacle);
    });
  }

  void stage(LogLevel level, const std::string& reason) {
    plan_.net.staged = true;
    log(site_.settings, level, site_.rank, "rows will pass through host memory, because ", reason);
  }

  /// The board and a wire of the same size keep their addresses, which graphs hold.
  Rails open_wire(const Node& node) {
    Network& net = plan_.net;
    const int64_t bytes = plan_.wire_bytes;
    if (!net.staged) {
      net.wire = node.windows[node.rank] + node.layout.wire_offset();
      dmabuf_ = site_.device.export_to_nics(net.wire, bytes);
      try {
        return open_rails(site_.attachment, {net.wire, bytes, site_.traits.cuda_device, dmabuf_.get()},
                          net.layout, net.channels);
      } catch (const Error& error) {
        // A provider can claim GPU memory on a host whose drivers then refuse it.
        if (site_.traits.cuda_device < 0 || site_.settings.gpu_direct == Wish::kOn) throw;
        stage(LogLevel::kWarn, error.what());
      }
    }
    if (host_wire_bytes_ != bytes) {
      host_wire_ = site_.device.allocate_host(bytes);
      host_wire_bytes_ = bytes;
    }
    net.wire = static_cast<std::byte*>(host_wire_.get());
    return open_rails(site_.attachment, {net.wire, bytes}, net.layout, net.channels);
  }

  void connect(const Group& group, Node& node) override {
    Network& net = plan_.net;
    Rails rails;
    agree(group, [&] {
      if (!board_) board_ = site_.device.allocate_host(sizeof(Board));
      net.board = static_cast<Board*>(std::memset(board_.get(), 0, sizeof(Board)));
      rails = open_wire(node);
    });
    Links links = connect_rails(group, nodes_, std::move(rails));
    node.net = net;

    ProxyHabits habits{site_.traits.spin, site_.traits.longest_nap};
    if (!net.staged) habits.flush = [this] { site_.device.flush_arrivals(); };
    habits.wake = [this, &node] { site_.device.wake(node); };
    agree(group, [&] {
      habits.cpus = cpus_near(site_.attachment.nics);
      proxy_ = std::make_unique<Proxy>(site_.rank, group.size, std::move(links), net.layout, *net.board,
                                       *node.report, habits);
      try {
        proxy_->await_greetings(site_.config.timeout_seconds);
      } catch (const Error& error) {
        throw Error(concat(error.what(), " over ", site_.attachment.describe(),
                           "; name NICs that can in FERRY_NICS"));
      }
    });
  }

  Totals earlier_;  ///< Of the proxies that were closed.
  Buffer board_;
  Buffer host_wire_;
  int64_t host_wire_bytes_ = 0;
  Descriptor dmabuf_;
  std::unique_ptr<Proxy> proxy_;
};

}  // namespace

std::unique_ptr<Gateway> make_proxy_gateway(const Gateway::Site& site) {
  return std::make_unique<ProxyGateway>(site);
}

}  // namespace ferry
