// A simulated warp serves a proxy or a GPU-initiated transport, whichever its exchange has, so the protocol
// is compiled once.
#pragma once

#include "kernels/internode/gpu_endpoint.hpp"
#include "support/simulated_warp.hpp"

namespace ferry {
namespace test {

template <class Warp>
class EitherEndpoint {
 public:
  explicit EitherEndpoint(WarpContext<Warp>& ctx)
      : posts_(ctx.node.net.port != nullptr), proxy_(ctx), gpu_transport_(ctx) {}

  void put(Peer peer, int32_t bytes) { posts_ ? gpu_transport_.put(peer, bytes) : proxy_.put(peer, bytes); }
  void credit(Peer peer) { posts_ ? gpu_transport_.credit(peer) : proxy_.credit(peer); }
  void send() { posts_ ? gpu_transport_.send() : proxy_.send(); }
  void fetch(ChannelEvent news, int32_t count, std::function<ChannelTarget(int32_t)> target_of) {
    posts_ ? gpu_transport_.fetch(news, count, std::ref(target_of))
           : proxy_.fetch(news, count, std::ref(target_of));
  }
  uint64_t* lock(ChannelEvent news) const { return posts_ ? gpu_transport_.lock(news) : proxy_.lock(news); }
  const MessageHead& head_in(Peer peer, uint64_t message) const {
    return posts_ ? gpu_transport_.head_in(peer, message) : proxy_.head_in(peer, message);
  }

 private:
  bool posts_;
  ProxyEndpoint<Warp> proxy_;
  GpuEndpoint<Warp> gpu_transport_;
};

}  // namespace test

template <int kLanes>
struct EndpointOf<test::SimulatedWarp<kLanes>> {
  using Type = test::EitherEndpoint<test::SimulatedWarp<kLanes>>;
};

}  // namespace ferry
