// One rank's way to the other nodes: its rails, the memory that they touch, and its proxy.
#pragma once

#include "devices/device.hpp"
#include "transports/proxy.hpp"

namespace ferry {

class Gateway {
 public:
  /// Collective. Chooses the network, and adds what it needs to `layout`.
  Gateway(const Group& group, const Config& config, const Settings& settings, Nodes nodes, Device& device,
          const TransportName& transport, const FindProviders& find, WindowLayout& layout);

  /// Collective, once the windows are mapped. Connects, and fills `node.net`.
  void open(const Group& group, Node& node);

  const Proxy& proxy() const { return *proxy_; }
  int64_t host_bytes() const { return int64_t{sizeof(Board)} + (net_.staged ? wire_bytes_ : 0); }
  std::string describe() const;

  /// Collective, on rails of its own. Returns the bytes a second that this rank sent, over about `bytes`.
  double plain_write_rate(const Group& group, int64_t bytes);

 private:
  void choose_memory();
  Rails open_wire(const Node& node);

  const int rank_;
  const double timeout_seconds_;
  const Settings settings_;
  const Nodes nodes_;
  Device& device_;
  const Device::NetworkTraits traits_;
  Attachment attachment_;
  Network net_;
  int64_t wire_bytes_ = 0;
  int64_t states_offset_ = 0;  ///< In the harbour.
  std::string why_staged_;

  Buffer board_;
  Buffer host_wire_;
  Descriptor dmabuf_;
  std::unique_ptr<Proxy> proxy_;
};

}  // namespace ferry
