// The network context of a transport whose writes a proxy thread posts. It owns the proxy, its FIFO and any
// staging buffer in host memory.
#include <algorithm>

#include "bootstrap/affinity.hpp"
#include "bootstrap/agree.hpp"
#include "common/log.hpp"
#include "net/network_context.hpp"
#include "net/proxy/plain_writes.hpp"
#include "net/proxy/proxy.hpp"

namespace ferry {
namespace {

/// Returns no CPUs if no NIC has a PCI address, which saves reading the topology.
std::vector<int> cpus_near(const std::vector<Nic>& nics) {
  std::vector<std::string> addresses;
  for (const Nic& nic : nics) {
    if (!nic.pci.empty()) addresses.push_back(nic.pci);
  }
  if (addresses.empty()) return {};
  return proxy_cpus(Topology::of_this_machine(), addresses, allowed_cpus());
}

class ProxyContext final : public NetworkContext {
 public:
  using NetworkContext::NetworkContext;

  bool reopens() const override { return true; }

  void close() override {
    proxy_.reset();
    dmabuf_ = {};
  }

  void add_totals(Stats& stats) override {
    if (!proxy_) return;
    stats.net_bytes_sent += proxy_->bytes_sent();
    stats.net_writes += proxy_->data_writes();
  }

  std::string cause() const override { return proxy_ ? proxy_->cause() : ""; }
  int64_t own_bytes() const override { return int64_t{sizeof(ProxyFifo)} + host_buffer_bytes_; }

  std::string describe() const override {
    return concat(setup_.transport.describe(),
                  plan_.connections.host_staged ? ", through host memory" : ", straight into the window");
  }

  double plain_write_rate(const Group& group, int64_t bytes) override {
    const Connections& connections = plan_.connections;
    const NetBufferLayout layout{plan_.net.chunk_bytes};
    const int64_t size = round_up(layout.start_of(connections.channels), WindowLayout::kPageBytes);
    Buffer memory;
    Rails rails;
    agree(group, [&] {
      memory = setup_.device.allocate_host(size);
      // Untouched pages would all be the one page of zeros, which never leaves the cache.
      std::memset(memory.get(), 1, size);
      rails = open_rails(setup_.transport, {static_cast<std::byte*>(memory.get()), size}, layout,
                         connections.channels);
    });
    Links links = connect_rails(group, nodes_, std::move(rails));
    const auto messages = static_cast<int>(ceil_div(bytes, layout.message_bytes * connections.relays));
    const std::vector<double> seconds = agree(
        group, [&] { return time_plain_writes(links, layout, messages, setup_.config.timeout_seconds); });
    return static_cast<double>(layout.message_bytes * messages * connections.channels) /
           std::ranges::max(seconds);
  }

 private:
  void choose_memory(const Group& group) override {
    agree(group, [&] {
      const std::string& unavailable_reason = setup_.transport.why_staged;
      if (unavailable_reason.empty()) return;
      if (setup_.settings.gpu_direct == Toggle::kOn) {
        throw Error(concat("FERRY_GPU_DIRECT is on, but ", unavailable_reason,
                           "; unset it to go through host memory"));
      }
      stage_in_host_memory(LogLevel::kInfo, unavailable_reason);
    });
  }

  void stage_in_host_memory(LogLevel level, const std::string& reason) {
    plan_.connections.host_staged = true;
    log(setup_.settings, level, setup_.rank, "rows will pass through host memory, because ", reason);
  }

  Rails register_buffer() {
    const Network& net = plan_.net;
    Connections& connections = plan_.connections;
    const int64_t bytes = plan_.net_buffer_bytes;
    const auto scope = setup_.device.network_scope();
    const int ranks = net.layout.keeps_packets() ? nodes_.ranks() : 0;
    if (!connections.host_staged) {
      dmabuf_ = setup_.device.export_to_nics(connections.net_buffer, bytes);
      try {
        return open_rails(setup_.transport,
                          {connections.net_buffer, bytes, setup_.traits.cuda_device, dmabuf_.get()},
                          net.layout, connections.channels, ranks);
      } catch (const Error& error) {
        // The drivers may take the small region of the trial, and refuse a large one.
        if (setup_.traits.cuda_device < 0 || setup_.settings.gpu_direct == Toggle::kOn) throw;
        stage_in_host_memory(LogLevel::kWarn, error.what());
      }
    }
    if (host_buffer_bytes_ != bytes) {
      host_buffer_ = setup_.device.allocate_host(bytes);
      host_buffer_bytes_ = bytes;
    }
    connections.net_buffer = static_cast<std::byte*>(host_buffer_.get());
    return open_rails(setup_.transport, {connections.net_buffer, bytes}, net.layout, connections.channels,
                      ranks);
  }

  void connect(const Group& group, Node& node) override {
    Network& net = plan_.net;
    Rails rails;
    agree(group, [&] {
      // On reopening it keeps its address, because captured graphs hold that.
      if (!fifo_) fifo_ = setup_.device.allocate_host(sizeof(ProxyFifo));
      net.fifo = static_cast<ProxyFifo*>(std::memset(fifo_.get(), 0, sizeof(ProxyFifo)));
      rails = register_buffer();
    });
    Links links = connect_rails(group, nodes_, std::move(rails), net.layout.keeps_packets());
    node.net = net;

    ProxyOptions options{setup_.traits.spin, setup_.traits.max_sleep};
    if (!plan_.connections.host_staged) options.flush = [this] { setup_.device.flush_arrivals(); };
    options.scope = [this] { return setup_.device.network_scope(); };
    options.wake = [this, &node] { setup_.device.wake(node); };
    agree(group, [&] {
      options.cpus = cpus_near(setup_.transport.nics);
      std::unique_ptr<Fetcher> fetcher;
      if (net.layout.keeps_packets()) {
        fetcher = std::make_unique<Fetcher>(setup_.rank, nodes_, links.by_rank, net.layout);
      }
      proxy_ = std::make_unique<Proxy>(setup_.rank, group.size, std::move(links), net.layout, *net.fifo,
                                       *node.report, options, std::move(fetcher));
      try {
        proxy_->await_handshakes(setup_.config.timeout_seconds);
      } catch (const Error& error) {
        throw Error(concat(error.what(), " over ", setup_.transport.describe(),
                           "; name NICs that can in FERRY_NICS"));
      }
    });
  }

  Buffer fifo_;
  Buffer host_buffer_;
  int64_t host_buffer_bytes_ = 0;
  Descriptor dmabuf_;
  std::unique_ptr<Proxy> proxy_;
};

}  // namespace

std::unique_ptr<NetworkContext> make_proxy_context(const NetworkContext::Setup& setup) {
  return std::make_unique<ProxyContext>(setup);
}

}  // namespace ferry
