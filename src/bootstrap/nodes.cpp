#include "bootstrap/nodes.hpp"

#include <algorithm>
#include <map>
#include <set>

namespace ferry {

std::vector<int> ranks_in(const RankSet& set) {
  std::vector<int> ranks;
  for (int rank = 0; rank < kMaxRanks; ++rank) {
    if (set[rank]) ranks.push_back(rank);
  }
  return ranks;
}

Cliques Cliques::of(const std::vector<std::string>& reaches) {
  Cliques cliques;
  std::vector<std::vector<int>> sets;
  for (int rank = 0; rank < static_cast<int>(reaches.size()); ++rank) {
    const auto mutual = [&](int other) { return reaches[rank][other] != 0 && reaches[other][rank] != 0; };
    auto set =
        std::ranges::find_if(sets, [&](const auto& others) { return std::ranges::all_of(others, mutual); });
    if (set == sets.end()) set = sets.emplace(set);
    set->push_back(rank);
    cliques.labels.push_back(set->front());
  }
  return cliques;
}

int Cliques::count() const { return static_cast<int>(std::set(labels.begin(), labels.end()).size()); }

Nodes::Nodes(const Cliques& cliques, int max_ranks) {
  std::map<int, int> filling;  // The node that each clique is filling, by label.
  for (const int label : cliques.labels) {
    if (!filling.contains(label) || size(filling[label]) == max_ranks) {
      filling[label] = count();
      members_.emplace_back();
    }
    const int node = filling[label];
    index_of_.push_back(size(node));
    members_[node].push_back(ranks());
    node_of_.push_back(node);
  }
  for (int node = 0, before = 0; node < count(); before += size(node++)) ranks_before_.push_back(before);
}

int Nodes::largest() const {
  return static_cast<int>(std::ranges::max(members_, {}, std::ranges::size).size());
}

std::vector<int> Nodes::by_position(int rank) const {
  std::vector<int> ranks = members_[node_of(rank)];
  for (int node = 0; node < count(); ++node) {
    if (node != node_of(rank)) ranks.insert(ranks.end(), members_[node].begin(), members_[node].end());
  }
  return ranks;
}

Nodes Nodes::without(const RankSet& excluded) const {
  Nodes nodes = *this;
  nodes.excluded_ = excluded;
  return nodes;
}

std::vector<int> Nodes::present() const { return ranks_in(first_ranks(ranks()) & ~excluded_); }

std::vector<int> Nodes::present(int node) const {
  std::vector<int> ranks = members_[node];
  std::erase_if(ranks, [&](int rank) { return excluded_[rank]; });
  return ranks;
}

std::vector<int> Nodes::others(int rank) const {
  std::vector<int> nodes;
  for (int node = 0; node < count(); ++node) {
    if (node != node_of(rank) && !present(node).empty()) nodes.push_back(node);
  }
  return nodes;
}

int Nodes::relay(int rank, int node) const {
  // Equal indices share a rail of the network. Between unequal nodes it matters more to spread the load.
  const int shift = size(node) == size(node_of(rank)) ? 0 : ranks_before_[node_of(rank)];
  const int usual = members_[node][(shift + index_of(rank)) % size(node)];
  if (!excluded_[usual]) return usual;
  // The remote sources of an excluded relay are spread over the rest.
  const std::vector<int> rest = present(node);
  return rest[(node_of(rank) + index_of(rank)) % rest.size()];
}

std::vector<int> Nodes::remote_sources(int rank) const {
  std::vector<int> sources = peers(rank);
  std::erase_if(sources, [&](int other) { return relay(other, node_of(rank)) != rank; });
  return sources;
}

std::vector<int> Nodes::peers(int rank) const {
  std::vector<int> peers;
  for (int other = 0; other < ranks(); ++other) {
    if (excluded_[other] || node_of(other) == node_of(rank)) continue;
    if (relay(other, node_of(rank)) == rank || relay(rank, node_of(other)) == other) peers.push_back(other);
  }
  return peers;
}

int index_in(const std::vector<int>& ascending, int value) {
  return static_cast<int>(std::lower_bound(ascending.begin(), ascending.end(), value) - ascending.begin());
}

}  // namespace ferry
