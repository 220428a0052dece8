// Made-up machines, as hwloc XML.
#pragma once

#include <string>
#include <vector>

namespace ferry::test {

/// The address of the device that a test calls `id`, from 0 to 255.
std::string pci(int id);

std::string devices(const std::vector<int>& ids);

/// A PCI switch above the devices and switches in `below`.
std::string pci_switch(const std::string& below);

/// Each package is a list of what its host bridges hold. Package p has CPUs 2p and 2p + 1; at most 16.
std::string machine_xml(const std::vector<std::vector<std::string>>& packages);

}  // namespace ferry::test
