// Made-up machines, as the folders of sysfs.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/topology.hpp"

namespace ferry::test {

/// Devices with a lower id are GPUs.
inline constexpr int kFirstNicId = 20;

/// The address of the device that a test calls `id`, from 0 to 255.
std::string pci(int id);

/// These two return descriptions, which can be joined with +.
std::string devices(const std::vector<int>& ids);
/// A PCI bridge above the devices and bridges in `below`.
std::string pci_switch(const std::string& below);

/// Each package is a list of what its host bridges hold. Package p has CPUs 2p and 2p + 1.
Topology machine(const std::vector<std::vector<std::string>>& packages);

}  // namespace ferry::test
