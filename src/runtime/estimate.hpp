// Estimates the memory and the traffic of an exchange for `ferry plan`, without a device or a network.
//
// The memory is exact, because it comes from the code that sizes real windows. The traffic is payload only:
// rows, scales, expert ids and weights. It leaves out the headers, counts and flags of the protocol.
#pragma once

#include <span>
#include <vector>

#include "bootstrap/nodes.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

struct Node;

/// A dispatch of BF16 rows with weights, and a staged combine of BF16 rows. No row is dropped.
struct Workload {
  Sizing sizing;
  int64_t ranks_per_node = 0;
  int64_t tokens = 0;  ///< On each rank.
  bool on_cpu = false;
  bool host_staged = false;  ///< The NICs write to host memory, and not to the window.
  bool push = false;         ///< See `Node::push`.
  bool local_pass = true;    ///< Whether the machine and the settings allow one.
  Layout layout = Layout::kExpert;
  Quantize quantize = Quantize::kNone;
  bool has_capacity = false;
  bool rank_partials = false;
};

/// One rank's memory. The first two fields add up to `Exchange::window_bytes`.
struct Footprint {
  int64_t window_bytes = 0;
  int64_t host_bytes = 0;
  int64_t registered_bytes = 0;  ///< The part of either that is registered with the NICs.
};

/// One rank's payload in one call.
struct RankTraffic {
  int64_t link_bytes = 0;  ///< What this rank itself reads from or writes to its node, as in `Stats`.
  int64_t link_in = 0;     ///< What comes to it within its node, whichever rank moves it.
  int64_t link_out = 0;
  int64_t net_bytes_sent = 0;
  int64_t net_bytes_received = 0;
  int64_t messages = 0;      ///< The messages of rows that it sends to other nodes.
  int64_t credit_bytes = 0;  ///< A credit for each such message that it receives.
};

struct CallTraffic {
  bool low_latency = false;
  std::vector<RankTraffic> ranks;
};

class Estimate {
 public:
  /// Throws `std::invalid_argument` where set-up or a call would.
  explicit Estimate(const Workload& workload);

  /// Sets the routing of one rank. `ids` is [tokens][topk]. A rank without a routing sends no rows.
  void route(int source, std::span<const int64_t> ids);

  const Nodes& nodes() const { return nodes_; }
  const std::vector<Footprint>& footprints() const { return footprints_; }
  CallTraffic dispatch() const;
  CallTraffic combine() const;

 private:
  /// All that the traffic needs to know of a call. It is the same for every rank.
  struct CallSizes {
    int64_t row_bytes = 0;    ///< With the row's scales.
    int64_t messages = 0;     ///< To each other node, in high-throughput mode.
    bool low_latency = true;  ///< Whether the batch is small enough for that mode on all ranks.
  };

  /// The part of one rank's batch that goes to one rank, or to one node.
  struct Load {
    int32_t tokens = 0;
    int32_t topk_entries = 0;
  };

  void size_calls(const Node& node);
  int64_t partials_for_node(int rank, int node) const;
  bool partials_fit_packets() const;

  Workload workload_;
  Nodes nodes_;
  std::vector<Footprint> footprints_;
  CallSizes dispatch_;
  CallSizes combine_;
  int64_t packet_messages_ = 1;      ///< In which a low-latency combine sends its rows to another node.
  bool pushes_rounds_ = false;       ///< Whether a high-throughput dispatch is pushed.
  bool local_pass_ = false;          ///< If so, the tokens' ranks read the partials.
  int64_t max_packet_partials_ = 0;  ///< How many rows those can hold.
  std::vector<std::vector<Load>> to_ranks_;  ///< [source][rank]
  std::vector<std::vector<Load>> to_nodes_;  ///< [source][node]
};

}  // namespace ferry
