// Assigns a host's NICs to its ranks at set-up, from the topology or from FERRY_NICS.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/affinity.hpp"
#include "bootstrap/nic.hpp"
#include "bootstrap/topology.hpp"

namespace ferry {

inline constexpr int kMaxRails = 8;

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

/// Returns the rails that `setting`, the value of `FERRY_NICS`, gives to the host's rank `local_rank`, as
/// indices into `nics`. "a,b" gives every rank both NICs, "a,b;c,d" gives rank i the group i % 2, and "a,a"
/// opens two rails on one NIC. A mistake in any group throws the same `Error` on every rank.
std::vector<int> named_nics(std::string_view setting, int local_rank, const std::vector<Nic>& nics);

}  // namespace ferry
