// One rank's way to the other nodes. This class lays out the network region, and a subclass posts the writes.
#pragma once

#include <optional>

#include "backend/device.hpp"
#include "net/network_region.hpp"
#include "net/transport_selection.hpp"

namespace ferry {

class NetworkContext {
 public:
  /// What stays the same for as long as the exchange lives.
  struct Setup {
    int rank;
    const Config& config;
    const Settings& settings;
    Device& device;
    Device::NetworkTraits traits;
    SelectedTransport transport;
  };

  struct Totals {
    int64_t bytes = 0;
    int64_t data_writes = 0;
  };

  /// Collective. Chooses the network.
  static std::unique_ptr<NetworkContext> make(const Group& group, const Config& config,
                                              const Settings& settings, Device& device,
                                              const TransportName& transport, const FindProviders& find);

  explicit NetworkContext(Setup setup) : setup_(std::move(setup)) {}
  virtual ~NetworkContext() = default;

  // These three are collective, and come in this order.

  /// Adds what it needs to `layout`.
  void fit(const Group& group, const Nodes& nodes, WindowLayout& layout);
  /// The zeroed windows of the node's `members`, if it is the transport that has to allocate them.
  virtual std::optional<Windows> map_windows(const Group& /*group*/, const std::vector<int>& /*members*/,
                                             int64_t /*bytes*/) {
    return std::nullopt;
  }
  /// Connects, and fills `node.net`.
  void open(const Group& group, Node& node);

  /// Whether those can be called again after `close`, and by fewer ranks.
  virtual bool reopens() const { return false; }
  /// After it no peer's write reaches this rank.
  virtual void close() {}

  /// Between calls.
  virtual Totals totals() = 0;
  /// What the transport said, after a `Failure::kNetwork` of this rank.
  virtual std::string cause() const { return {}; }
  /// The memory that it holds outside the window.
  virtual int64_t own_bytes() const = 0;
  virtual std::string describe() const = 0;
  const SelectedTransport& transport() const { return setup_.transport; }

  /// Collective, on rails of its own. Returns the bytes a second that this rank sent, over about `bytes`, or
  /// 0 if the transport has no plain writes.
  virtual double plain_write_rate(const Group& /*group*/, int64_t /*bytes*/) { return 0; }

 protected:
  /// Collective, once `plan_` is made. It may stage the network buffer, and change its size.
  virtual void choose_memory(const Group& group) = 0;
  /// Collective, once the network region is charted. Fills the rest of `plan_.net`, and copies that to
  /// `node.net`.
  virtual void connect(const Group& group, Node& node) = 0;

  const Setup setup_;
  Nodes nodes_{{}, 1};
  NetworkRegionPlan plan_;
};

}  // namespace ferry
