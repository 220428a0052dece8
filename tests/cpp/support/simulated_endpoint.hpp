// The `Endpoint` of a simulated warp. It chooses at run time between a proxy and a GPU-initiated transport,
// so that the kernels are compiled only once.
#pragma once

#include "kernels/internode/gpu_endpoint.hpp"
#include "support/simulated_warp.hpp"

namespace ferry {
namespace test {

template <class Warp>
class EitherEndpoint {
 public:
  explicit EitherEndpoint(WarpContext<Warp>& ctx)
      : gpu_initiated_(ctx.node.net.port != nullptr), proxy_(ctx), gpu_transport_(ctx) {}

  void put(Peer peer, int32_t bytes) {
    gpu_initiated_ ? gpu_transport_.put(peer, bytes) : proxy_.put(peer, bytes);
  }
  void credit(Peer peer) { gpu_initiated_ ? gpu_transport_.credit(peer) : proxy_.credit(peer); }
  void send() { gpu_initiated_ ? gpu_transport_.send() : proxy_.send(); }
  void fetch(ChannelEvent event, int32_t count, std::function<ChannelTarget(int32_t)> target_of) {
    gpu_initiated_ ? gpu_transport_.fetch(event, count, std::ref(target_of))
                   : proxy_.fetch(event, count, std::ref(target_of));
  }
  uint64_t* lock(ChannelEvent event) const {
    return gpu_initiated_ ? gpu_transport_.lock(event) : proxy_.lock(event);
  }
  const MessageHead& head_in(Peer peer, uint64_t message) const {
    return gpu_initiated_ ? gpu_transport_.head_in(peer, message) : proxy_.head_in(peer, message);
  }

 private:
  bool gpu_initiated_;
  ProxyEndpoint<Warp> proxy_;
  GpuEndpoint<Warp> gpu_transport_;
};

}  // namespace test

template <int kLanes>
struct EndpointOf<test::SimulatedWarp<kLanes>> {
  using Type = test::EitherEndpoint<test::SimulatedWarp<kLanes>>;
};

}  // namespace ferry
