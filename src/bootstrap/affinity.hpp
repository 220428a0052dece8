// Which CPUs a thread runs on.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/topology.hpp"

namespace ferry {

/// The CPUs that the calling thread may use, ascending; none if the kernel will not say.
std::vector<int> allowed_cpus();

/// Those of `allowed` that are near any of these NICs, or all of `allowed` if none is.
std::vector<int> proxy_cpus(const Topology& topology, const std::vector<std::string>& nic_pci_addresses,
                            const std::vector<int>& allowed);

/// Confines the calling thread, and no other, to `cpus`. False if the kernel refuses, which changes nothing
/// and costs only speed.
bool pin_this_thread(const std::vector<int>& cpus);

}  // namespace ferry
