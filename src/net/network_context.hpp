// One rank's connection to the other nodes, which set-up creates when the group spans several. This class
// lays out the network region of the window. Its two subclasses post the writes, from a proxy thread or from
// the kernels.
#pragma once

#include <optional>

#include "backend/device.hpp"
#include "net/network_region.hpp"
#include "net/transport_selection.hpp"

namespace ferry {

class NetworkContext {
 public:
  /// The inputs that no regrouping changes, unless it brings a new process that needs another transport.
  struct Setup {
    int rank;
    const Config& config;
    const Settings& settings;
    Device& device;
    Device::NetworkTraits traits;
    SelectedTransport transport;
  };

  /// Collective. Selects the transport between `nodes`, and logs the choice.
  static SelectedTransport select(const Group& group, const Nodes& nodes, const Config& config,
                                  const Settings& settings, Device& device, const TransportName& name,
                                  const FindProviders& find);
  /// Collective. Creates the subclass for the transport.
  static std::unique_ptr<NetworkContext> make(const Group& group, const Config& config,
                                              const Settings& settings, Device& device,
                                              const SelectedTransport& transport);

  explicit NetworkContext(Setup setup) : setup_(std::move(setup)) {}
  virtual ~NetworkContext() = default;

  // The next three methods are collective, and are called in this order.

  /// Adds the network region to `layout`, and the message memory unless it `reopens`.
  void fit(const Group& group, const Nodes& nodes, const LowLatencySizes& sizes, WindowLayout& layout);
  /// Returns the zeroed windows of the node's `members`, if the transport has to allocate them itself.
  virtual std::optional<Windows> map_windows(const Group& /*group*/, const std::vector<int>& /*members*/,
                                             int64_t /*bytes*/) {
    return std::nullopt;
  }
  /// Connects, and fills `node.net`. `message_memory` is zeroed, and by rank within the node.
  void open(const Group& group, Node& node, const std::vector<std::byte*>& message_memory);
  /// After `fit`.
  int64_t message_memory_bytes() const { return plan_.message_memory_bytes(); }

  /// Whether those three can be called again after `close`, and by fewer ranks.
  virtual bool reopens() const { return false; }
  /// After this, no peer's write reaches this rank.
  virtual void close() {}

  /// Adds what this rank has sent. Call it only between calls.
  virtual void add_totals(Stats& stats) = 0;
  /// The transport's error text, after a `Failure::kNetwork` of this rank.
  virtual std::string cause() const { return {}; }
  /// What it holds besides the window and the message memory.
  virtual int64_t own_bytes() const = 0;
  virtual std::string describe() const = 0;
  const SelectedTransport& transport() const { return setup_.transport; }
  /// After `close`, if it `reopens`. Captured graphs stay valid.
  void replace_transport(const SelectedTransport& transport) { setup_.transport = transport; }

  /// Collective. Measures plain writes of about `bytes` on separate rails. Returns the bytes per second that
  /// this rank sent, or 0 if the transport has no plain writes.
  virtual double plain_write_rate(const Group& /*group*/, int64_t /*bytes*/) { return 0; }

 protected:
  /// Collective, once `plan_` is computed. It decides whether rows are staged in a buffer outside the window.
  virtual void choose_memory(const Group& group) = 0;
  /// Collective. Fills the rest of `plan_`, and copies its `net` to `node.net`.
  virtual void connect(const Group& group, Node& node) = 0;

  Setup setup_;
  Nodes nodes_{{}, 1};
  NetworkRegionPlan plan_;
};

/// These create the two subclasses. The first is collective.
std::unique_ptr<NetworkContext> make_gpu_initiated_context(const Group& group,
                                                           const NetworkContext::Setup& setup);
std::unique_ptr<NetworkContext> make_proxy_context(const NetworkContext::Setup& setup);

}  // namespace ferry
