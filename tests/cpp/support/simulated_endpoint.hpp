// A simulated team serves a proxy or a courier, whichever its exchange has, so the protocol is compiled once.
#pragma once

#include "kernels/internode/gpu_endpoint.hpp"
#include "support/simulated_warp.hpp"

namespace ferry {
namespace test {

template <class Team>
class EitherEnd {
 public:
  explicit EitherEnd(Worker<Team>& worker)
      : posts_(worker.node.net.port != nullptr), proxy_(worker), courier_(worker) {}

  void put(Peer peer, int32_t bytes) { posts_ ? courier_.put(peer, bytes) : proxy_.put(peer, bytes); }
  void credit(Peer peer) { posts_ ? courier_.credit(peer) : proxy_.credit(peer); }
  void send() { posts_ ? courier_.send() : proxy_.send(); }
  void fetch(News news, int32_t count, std::function<Goal(int32_t)> goal_of) {
    posts_ ? courier_.fetch(news, count, std::ref(goal_of)) : proxy_.fetch(news, count, std::ref(goal_of));
  }
  uint64_t* lock(News news) const { return posts_ ? courier_.lock(news) : proxy_.lock(news); }
  const Head& head_in(Peer peer, uint64_t message) const {
    return posts_ ? courier_.head_in(peer, message) : proxy_.head_in(peer, message);
  }

 private:
  bool posts_;
  ProxyEnd<Team> proxy_;
  CourierEnd<Team> courier_;
};

}  // namespace test

template <int kLanes>
struct EndOf<test::SimulatedTeam<kLanes>> {
  using Type = test::EitherEnd<test::SimulatedTeam<kLanes>>;
};

}  // namespace ferry
