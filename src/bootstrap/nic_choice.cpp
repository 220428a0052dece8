#include "bootstrap/nic_choice.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <utility>

namespace ferry {
namespace {

using Indices = std::vector<int>;

/// Returns the `indices` that have the highest score. `indices` must not be empty.
template <class Score>
Indices best_of(const Indices& indices, const Score& score) {
  const auto highest = score(std::ranges::max(indices, {}, score));
  Indices best = indices;
  std::erase_if(best, [&](int index) { return score(index) < highest; });
  return best;
}

/// A NIC of another speed is usually on another network, for storage or management, and would otherwise slow
/// down a striped message. So only one speed is kept, the one that gives the host the most bandwidth.
Indices capable_nics(const std::vector<Nic>& nics) {
  Indices all(nics.size());
  std::iota(all.begin(), all.end(), 0);
  const Indices kind = best_of(all, [&](int nic) { return std::pair(nics[nic].by_default, nics[nic].rdma); });
  std::map<double, double> total_at_speed;
  for (const int nic : kind) total_at_speed[nics[nic].gigabits] += nics[nic].gigabits;
  return best_of(kind, [&](int nic) {
    // IP interfaces are not striped over, so their speeds do not add up.
    return std::pair(nics[nic].rdma ? total_at_speed[nics[nic].gigabits] : 0, nics[nic].gigabits);
  });
}

/// Returns the first rank on the same GPU as `rank`. A CPU rank shares with no other.
int first_on_gpu(const std::vector<std::string>& gpus, int rank) {
  const std::optional<PciAddress> address = parse_pci_address(gpus[rank]);
  if (!address) return rank;
  return static_cast<int>(std::ranges::find(gpus, address, parse_pci_address) - gpus.begin());
}

/// Ranks that have the same nearest NICs.
struct Pool {
  Indices nics;
  Indices ranks;
};

/// The pools with the fewest NICs come first, so that the others can avoid their NICs.
std::vector<Pool> form_pools(const Topology& topology, const std::vector<std::string>& gpus,
                             const std::vector<Nic>& nics) {
  const Indices capable = capable_nics(nics);
  std::vector<Pool> pools;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    if (first_on_gpu(gpus, rank) != rank) continue;
    const Indices nearest =
        best_of(capable, [&](int nic) { return topology.nearness(gpus[rank], nics[nic].pci); });
    auto pool = std::ranges::find(pools, nearest, &Pool::nics);
    if (pool == pools.end()) pool = pools.insert(pool, {nearest, {}});
    pool->ranks.push_back(rank);
  }
  std::ranges::sort(pools, {}, [](const Pool& pool) { return std::pair(pool.nics.size(), pool.ranks[0]); });
  return pools;
}

/// Takes the `count` NICs of `choices` that have the fewest users. Ties go to the lowest index.
Indices take_least_used(Indices choices, int count, std::vector<int>& num_users) {
  std::ranges::sort(choices, {}, [&](int nic) { return std::pair(num_users[nic], nic); });
  choices.resize(count);
  std::ranges::sort(choices);
  for (const int nic : choices) ++num_users[nic];
  return choices;
}

}  // namespace

std::vector<std::vector<int>> assign_nics(const Topology& topology, const std::vector<std::string>& gpus,
                                          const std::vector<Nic>& nics) {
  std::vector<Indices> rails(gpus.size());
  if (nics.empty()) return rails;
  std::vector<int> num_users(nics.size());
  for (const Pool& pool : form_pools(topology, gpus, nics)) {
    // The share is rounded down. A call ends with its slowest rank, so an extra rail for only some ranks
    // gains nothing.
    const auto num_free = std::ranges::count_if(pool.nics, [&](int nic) { return num_users[nic] == 0; });
    const int share = static_cast<int>(num_free / std::ssize(pool.ranks));
    const int count = nics[pool.nics[0]].rdma ? std::clamp(share, 1, kMaxRails) : 1;
    for (const int rank : pool.ranks) rails[rank] = take_least_used(pool.nics, count, num_users);
  }
  for (int rank = 0; rank < std::ssize(gpus); ++rank) rails[rank] = rails[first_on_gpu(gpus, rank)];
  return rails;
}

std::vector<Nic> choose_rails(const Topology& topology, const HostRanks& host,
                              const std::vector<Nic>& allowed, const Settings& settings) {
  if (has_nic_groups(settings)) return allowed;
  const Indices indices = assign_nics(topology, host.gpus, allowed)[host.own];
  std::vector<Nic> rails(indices.size());
  std::ranges::transform(indices, rails.begin(), [&](int index) { return allowed[index]; });
  return rails;
}

}  // namespace ferry
