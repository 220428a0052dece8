// Assigns a host's NICs to its ranks at set-up, from the topology.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/affinity.hpp"
#include "bootstrap/nic_filter.hpp"
#include "bootstrap/topology.hpp"

namespace ferry {

/// Returns the rails of each rank of this host, as ascending indices into `nics`. Each rank gets at least
/// one, unless `nics` is empty. `gpus` holds each rank's PCI address, or "" for a CPU rank. The same
/// arguments give the same result, so ranks need not exchange it.
///
/// Only one kind of NIC is used: `by_default` ones if there are any, then RDMA ones if there are any, and all
/// of one speed. GPUs divide their nearest NICs equally, and share them when there are too few. Ranks on one
/// GPU have the same rails. Without RDMA a rank has one rail, because IP interfaces may be on unrelated
/// networks.
std::vector<std::vector<int>> assign_nics(const Topology& topology, const std::vector<std::string>& gpus,
                                          const std::vector<Nic>& nics);

/// A group's ranks on this host.
struct HostRanks {
  std::vector<std::string> gpus{""};  ///< As `assign_nics` takes them.
  int own = 0;                        ///< This rank's index in `gpus`.

  /// Returns the number by which FERRY_NICS deals its groups. It is the GPU's, so that two groups of ranks on
  /// one host do not both start with the first NIC.
  int position(const Topology& topology) const { return topology.gpu_index(gpus[own]).value_or(own); }
};

/// Returns this rank's rails among what `allowed_nics` has left to it.
std::vector<Nic> choose_rails(const Topology& topology, const HostRanks& host,
                              const std::vector<Nic>& allowed, const Settings& settings);

}  // namespace ferry
