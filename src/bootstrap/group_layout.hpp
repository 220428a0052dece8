// What set-up has decided for the whole group, and how that follows when places are empty or change hosts.
//
// The nodes are among a kernel's arguments, so a captured graph holds them. An empty place therefore has a
// node from the start, and the nodes stay as they are for as long as each one's ranks can map each other.
#pragma once

#include <cstdint>

#include "bootstrap/nodes.hpp"
#include "common/settings.hpp"
#include "ferry/group.hpp"

namespace ferry {

/// It is equal on all members. A new process gets it from its ticket, and again when it is included.
struct GroupLayout {
  /// The transport between the nodes.
  struct Transport {
    std::string provider;  ///< It is empty if none has been needed yet.
    bool rdma = false;
    bool one_host = false;  ///< Whether it was chosen for ranks on one host, and may reach no other.

    bool operator==(const Transport&) const = default;
    static void fields(auto& self, auto& visit) { visit(self.provider, self.rdma, self.one_host); }
  };

  std::uint64_t serial = 0;           ///< It grows whenever the ranks have looked at their hosts again.
  std::vector<std::int16_t> node_of;  ///< By rank.
  std::vector<std::uint8_t> pushes;   ///< By node: see `Node::push`.
  CudaWindow window_kind = CudaWindow::kAuto;
  bool local_pass = false;  ///< Whether the windows have send buffers, if there is one node.
  Transport transport;

  static void fields(auto& self, auto& visit) {
    visit(self.serial, self.node_of, self.pushes, self.window_kind, self.local_pass, self.transport);
  }

  void set_nodes(const Nodes& nodes);
  Nodes nodes() const;
  /// Whether one that came from another process is well-formed.
  bool valid_for(int ranks) const;
};

/// The nodes of a new group, whose first ranks are in `cliques` and whose other places are empty. Those fill
/// the last rank's node, and then new ones, up to `max_node_ranks`. If that is `kMaxNodeRanks` and the group
/// has several nodes already, the largest gives the size.
Nodes plan_nodes(const Cliques& cliques, int places, int max_node_ranks);

// In the next two, `cliques` has only the ranks that are present in `nodes`, in ascending order.

/// Whether each node's ranks are in one clique.
bool fit_cliques(const Nodes& nodes, const Cliques& cliques);
/// New nodes from the cliques. An excluded rank stays with a rank of its node, if any is present.
Nodes follow_cliques(const Nodes& nodes, const Cliques& cliques, int max_node_ranks);

/// The places after the ranks of `group`.
inline RankSet empty_places(const Group& group, int places) {
  return first_ranks(places) & ~first_ranks(group.size);
}

// Collective steps see the excluded ranks in one of two ways. In the group of a regrouping, each keeps its
// number, and its entry in an all-gather is a copy of the caller's.

/// Such a group, with empty places after the ranks of `group`.
Group with_empty_places(const Group& group, int places);
/// Such a group, in which only `rank` is present.
Group group_of_one(int rank, int places);
/// The ranks of such a group that are present in `nodes`, numbered from 0. Discovery uses this.
Group present_in(const Group& group, const Nodes& nodes);
/// The nodes in those numbers.
Nodes present_nodes(const Nodes& nodes);

}  // namespace ferry
