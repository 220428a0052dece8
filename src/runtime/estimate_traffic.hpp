// The bytes that the calls of a forecast move.
#pragma once

#include "runtime/estimate.hpp"

namespace ferry {

/// One rank's part of one call.
struct RankTraffic {
  int64_t link_bytes = 0;  ///< As in `Stats`: those that this rank reads or writes itself.
  int64_t link_in = 0;     ///< Those that come to it within its node, whoever moves them.
  int64_t link_out = 0;
  int64_t net_bytes_sent = 0;  ///< As in `Stats`, but without credits.
  int64_t net_bytes_received = 0;
  /// At most: one write stands for all the credits that became due while the last was on its way.
  int64_t credit_bytes = 0;
  int64_t messages = 0;  ///< With one rail, `Stats::net_writes`.
};

struct CallTraffic {
  bool low_latency = false;
  std::vector<RankTraffic> ranks;
};

CallTraffic dispatch_traffic(const Estimate& estimate);
CallTraffic combine_traffic(const Estimate& estimate);

}  // namespace ferry
