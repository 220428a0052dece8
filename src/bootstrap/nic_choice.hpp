// Which NICs each rank of a host sends through.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/affinity.hpp"
#include "bootstrap/nic.hpp"
#include "bootstrap/topology.hpp"

namespace ferry {

inline constexpr int kMaxRails = 8;

/// For each rank of this host, its rails as ascending indices into `nics`: at least one, unless `nics` is
/// empty. `gpus` holds each rank's PCI address, or "" for a CPU rank. The same arguments give the same
/// answer, so ranks need not exchange it.
///
/// Only one kind of NIC is used: `by_default` if any is, then RDMA if any is, and all of one speed. GPUs
/// divide their nearest NICs equally, and share them when there are too few. Ranks on one GPU have the same
/// rails. Without RDMA a rank has one rail, because IP interfaces may be on unrelated networks.
std::vector<std::vector<int>> assign_nics(const Topology& topology, const std::vector<std::string>& gpus,
                                          const std::vector<Nic>& nics);

/// The rails that `setting`, the value of `FERRY_NICS`, gives to the host's rank `local_rank`, as indices
/// into `nics`. "a,b" gives every rank both; "a,b;c,d" gives rank i group i % 2; "a,a" is two rails.
/// A fault in any group throws the same `Error` on every rank.
std::vector<int> named_nics(std::string_view setting, int local_rank, const std::vector<Nic>& nics);

}  // namespace ferry
