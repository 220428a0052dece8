// CPU affinity, which keeps a proxy thread near its NICs.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/topology.hpp"

namespace ferry {

/// The CPUs that the calling thread may use, in ascending order. The list is empty if the kernel does not
/// say.
std::vector<int> allowed_cpus();

/// Returns the CPUs of `allowed` that are near any of these NICs, or all of `allowed` if none is.
std::vector<int> proxy_cpus(const Topology& topology, const std::vector<std::string>& nic_pci_addresses,
                            const std::vector<int>& allowed);

/// Pins only the calling thread to `cpus`. Returns false if the kernel refuses, which costs nothing but
/// speed.
bool pin_this_thread(const std::vector<int>& cpus);

}  // namespace ferry
