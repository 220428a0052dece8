#include "bootstrap/group_layout.hpp"

#include <algorithm>

namespace ferry {
namespace {

/// The clique of each rank that is present, and -1 for the others.
std::vector<int> labels_by_rank(const Nodes& nodes, const Cliques& cliques) {
  std::vector<int> labels(nodes.ranks(), -1);
  auto next = cliques.labels.begin();
  for (const int rank : nodes.present()) labels[rank] = *next++;
  return labels;
}

}  // namespace

void GroupLayout::set_nodes(const Nodes& nodes) {
  node_of.resize(nodes.ranks());
  for (int rank = 0; rank < nodes.ranks(); ++rank) node_of[rank] = static_cast<int16_t>(nodes.node_of(rank));
}

Nodes GroupLayout::nodes() const { return {{{node_of.begin(), node_of.end()}, ""}, kMaxNodeRanks}; }

bool GroupLayout::valid_for(int ranks) const {
  if (std::ssize(node_of) != ranks || window_kind < CudaWindow::kAuto || window_kind > CudaWindow::kIpc) {
    return false;
  }
  const Nodes made = nodes();
  GroupLayout remade;
  remade.set_nodes(made);
  return remade.node_of == node_of && std::ssize(pushes) == made.count();
}

Nodes plan_nodes(const Cliques& cliques, int places, int max_node_ranks) {
  const Nodes found(cliques, max_node_ranks);
  const int size = max_node_ranks == kMaxNodeRanks && found.count() > 1 ? found.largest() : max_node_ranks;
  Cliques planned = cliques;
  planned.labels.resize(places, cliques.labels.back());
  return {planned, size};
}

bool fit_cliques(const Nodes& nodes, const Cliques& cliques) {
  const std::vector<int> labels = labels_by_rank(nodes, cliques);
  return std::ranges::all_of(nodes.present(), [&](int rank) {
    return labels[rank] == labels[nodes.present(nodes.node_of(rank)).front()];
  });
}

Nodes follow_cliques(const Nodes& nodes, const Cliques& cliques, int max_node_ranks) {
  Cliques all{labels_by_rank(nodes, cliques), ""};
  for (int node = 0; node < nodes.count(); ++node) {
    const std::vector<int> present = nodes.present(node);
    // Groups grow upwards, so an empty place is likeliest to be filled on the host of the rank before it.
    int label = present.empty() ? kMaxRanks + node : all.labels[present.front()];
    for (const int rank : nodes.members(node)) {
      if (all.labels[rank] < 0) all.labels[rank] = label;
      label = all.labels[rank];
    }
  }
  return Nodes(all, max_node_ranks).without(nodes.excluded());
}

Group with_empty_places(const Group& group, int places) {
  return {group.rank, places, [group, places](const std::string& mine) {
            std::vector<std::string> all = group.all_gather(mine);
            all.insert(all.end(), places - group.size, mine);
            return all;
          }};
}

Group group_of_one(int rank, int places) {
  return {rank, places, [places](const std::string& mine) { return std::vector(places, mine); }};
}

Group present_in(const Group& group, const Nodes& nodes) {
  if (nodes.excluded().none()) return group;
  const std::vector<int> present = nodes.present();
  return {index_in(present, group.rank), static_cast<int>(present.size()),
          [group, present](const std::string& mine) {
            const std::vector<std::string> all = group.all_gather(mine);
            std::vector<std::string> kept;
            kept.reserve(present.size());
            for (const int rank : present) kept.push_back(all.at(rank));
            return kept;
          }};
}

Nodes present_nodes(const Nodes& nodes) {
  Cliques cliques;
  for (const int rank : nodes.present()) cliques.labels.push_back(nodes.node_of(rank));
  return {cliques, kMaxNodeRanks};
}

}  // namespace ferry
