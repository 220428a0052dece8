// Groups ranks into nodes, and pairs each rank with a relay on every other node. Every rank computes the same
// result at set-up, without communication.
#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "ferry/types.hpp"

namespace ferry {

using RankSet = std::bitset<kMaxRanks>;

/// The ranks from 0 to `count` - 1.
inline RankSet first_ranks(int count) { return ~RankSet() >> (kMaxRanks - count); }
/// Lists the ranks in ascending order.
std::vector<int> ranks_in(const RankSet& set);

/// A partition of the group into cliques. The ranks of a clique can all map each other's windows, as in an
/// NVLink domain.
struct Cliques {
  std::vector<int> labels;         ///< For each rank, the lowest rank of its clique.
  std::string unavailable_reason;  ///< Why ranks of one host cannot map each other, if any cannot.

  /// `reaches[a][b]` is non-zero if rank a can map rank b's window.
  static Cliques of(const std::vector<std::string>& reaches);
  int count() const;
};

/// Nodes are ordered by their lowest ranks, and a node's ranks are in ascending order.
class Nodes {
 public:
  /// Splits each clique into nodes of `max_ranks`, and one node for the remainder.
  Nodes(const Cliques& cliques, int max_ranks);

  int count() const { return static_cast<int>(members_.size()); }
  int ranks() const { return static_cast<int>(node_of_.size()); }
  const std::vector<int>& members(int node) const { return members_[node]; }
  int size(int node) const { return static_cast<int>(members_[node].size()); }
  int largest() const;
  int node_of(int rank) const { return node_of_[rank]; }
  int index_of(int rank) const { return index_of_[rank]; }
  /// Lists all ranks in the order in which the kernels of `rank` number them, with its own node first.
  std::vector<int> by_position(int rank) const;

  /// Returns the same nodes with some ranks excluded. Those keep their positions, but the methods below leave
  /// them out.
  Nodes without(const RankSet& excluded) const;
  const RankSet& excluded() const { return excluded_; }
  std::vector<int> present() const;
  std::vector<int> present(int node) const;
  /// The nodes other than this rank's, in ascending order.
  std::vector<int> others(int rank) const;
  /// The rank of `node` that receives this rank's tokens over the network.
  int relay(int rank, int node) const;
  /// The ranks that use this one as their relay, in ascending order.
  std::vector<int> remote_sources(int rank) const;
  /// This rank's relays and remote sources, in ascending order. A peer's index is the number of the channel
  /// to it.
  std::vector<int> peers(int rank) const;

 private:
  std::vector<std::vector<int>> members_;
  std::vector<int> node_of_;
  std::vector<int> index_of_;
  std::vector<int> ranks_before_;  ///< For each node, the ranks in all earlier nodes.
  RankSet excluded_;
};

/// Returns the index of `value` in a sorted list, or where it would be inserted.
int index_in(const std::vector<int>& ascending, int value);

}  // namespace ferry
