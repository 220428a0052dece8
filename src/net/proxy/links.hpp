// Opens a rank's rails at set-up, and connects them to the rails of its peers on other nodes.
#pragma once

#include "bootstrap/nodes.hpp"
#include "common/wire.hpp"
#include "net/transport_selection.hpp"

namespace ferry {

using Rails = std::vector<std::unique_ptr<Rail>>;

/// A pair of a local rail and one of the peer's rails.
struct Path {
  int rail = 0;
  int peer = 0;  ///< The number that `Rail::connect` returned.
};

/// The paths of one channel. Both ends have the same paths in the same order.
struct Link {
  int rank = 0;
  int channel_there = 0;
  std::vector<Path> paths;
};

struct Links {
  Rails rails;
  std::vector<Link> by_channel;
  std::vector<int> by_rank{};  ///< If packets are kept: the first rail's number for each remote rank, or -1.
};

/// `ranks` is the size of the group, if packets are kept.
Rails open_rails(const SelectedTransport& transport, const Region& region, const NetBufferLayout& layout,
                 int channels, int ranks = 0);

/// Collective.
Links connect_rails(const Group& group, const Nodes& nodes, Rails rails, bool keeps_packets = false);

}  // namespace ferry
