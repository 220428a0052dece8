// Which ranks form a node, and who talks to whom between nodes. Every rank works out the same answers.
#pragma once

#include <bitset>
#include <string>
#include <vector>

#include "ferry/types.hpp"

namespace ferry {

using RankSet = std::bitset<kMaxRanks>;

/// Ascending.
std::vector<int> ranks_in(const RankSet& set);

/// Sets of ranks that can all map each other's windows.
struct Cliques {
  std::vector<int> labels;         ///< By rank: the lowest rank of its set.
  std::string unavailable_reason;  ///< What keeps ranks of one host apart, if anything does.

  /// `reaches[a][b]` is non-zero if rank a can map rank b's window.
  static Cliques of(const std::vector<std::string>& reaches);
  int count() const;
};

/// Nodes are in the order of their lowest ranks, and a node's ranks ascend.
class Nodes {
 public:
  /// Cuts each island into nodes of `max_ranks`, and one of the rest.
  Nodes(const Cliques& cliques, int max_ranks);

  int count() const { return static_cast<int>(members_.size()); }
  int ranks() const { return static_cast<int>(node_of_.size()); }
  const std::vector<int>& members(int node) const { return members_[node]; }
  int size(int node) const { return static_cast<int>(members_[node].size()); }
  int largest() const;
  int node_of(int rank) const { return node_of_[rank]; }
  int index_of(int rank) const { return index_of_[rank]; }
  /// All ranks, as this one's warps number them: see cluster.hpp.
  std::vector<int> by_position(int rank) const;

  /// The same nodes, in which these ranks keep their places and do nothing. The methods below leave them out.
  Nodes without(const RankSet& excluded) const;
  std::vector<int> present(int node) const;
  /// The nodes other than this rank's, ascending.
  std::vector<int> others(int rank) const;
  /// The rank of another node that takes this rank's tokens.
  int relay(int rank, int node) const;
  /// The ranks whose relay this one is, ascending.
  std::vector<int> remote_sources(int rank) const;
  /// Its relays and remote sources, ascending. A peer's index is the number of their channel at this end.
  std::vector<int> peers(int rank) const;

 private:
  std::vector<std::vector<int>> members_;
  std::vector<int> node_of_;
  std::vector<int> index_of_;
  std::vector<int> ranks_before_;  ///< By node.
  RankSet excluded_;
};

/// `value` must be there.
int index_in(const std::vector<int>& ascending, int value);

}  // namespace ferry
