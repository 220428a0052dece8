// An exchange that is only imagined: each rank's memory and calls, fitted as set-up and the calls fit them,
// and where a routing sends its tokens. Nothing here touches a device or a network.
#pragma once

#include <span>
#include <vector>

#include "bootstrap/nodes.hpp"
#include "common/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

/// A dispatch of BF16 rows with weights, and a staged combine of BF16 rows. No row is dropped.
struct Workload {
  Sizing sizing;
  int64_t ranks_per_node = 0;
  int64_t tokens = 0;  ///< On each rank.
  bool on_cpu = false;
  bool staged = false;  ///< See `Network::staged`.
  bool push = false;    ///< See `Node::push`.
  Layout layout = Layout::kExpert;
  Quantize quantize = Quantize::kNone;
  bool has_capacity = false;
  bool rank_partials = false;
};

/// One rank's memory. The first two add up to `Exchange::window_bytes`.
struct Footprint {
  int64_t window_bytes = 0;
  int64_t host_bytes = 0;
  int64_t registered_bytes = 0;  ///< The part of either that the NICs touch.
};

class Estimate {
 public:
  struct Rank {
    Node node;  ///< Without its pointers, like the calls.
    DispatchCall dispatch;
    CombineCall combine;
    std::vector<int> remote_sources;
    Footprint footprint;
  };

  /// What one rank's batch has for a rank, or for a node.
  struct Load {
    int32_t tokens = 0;
    int32_t topk_entries = 0;
    int32_t handed_on = 0;  ///< Tokens whose place in the dispatch ring a later token takes.
    int32_t lapped = 0;     ///< Tokens whose place in the combine ring an earlier token had.
  };

  /// Throws `std::invalid_argument` where set-up or a call would.
  explicit Estimate(const Workload& workload);

  /// `ids` is [tokens][topk]. A source that has not been routed chooses nothing.
  void route(int source, std::span<const int64_t> ids);

  const Workload& workload() const { return workload_; }
  const Nodes& nodes() const { return nodes_; }
  const Rank& rank(int rank) const { return ranks_[rank]; }
  const Load& to_rank(int source, int rank) const { return to_ranks_[source][rank]; }
  const Load& to_node(int source, int node) const { return to_nodes_[source][node]; }

 private:
  Workload workload_;
  Nodes nodes_;
  std::vector<Rank> ranks_;
  std::vector<std::vector<Load>> to_ranks_;
  std::vector<std::vector<Load>> to_nodes_;
};

}  // namespace ferry
