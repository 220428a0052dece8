// Where a machine's PCI devices sit, relative to each other and to its CPUs.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "bootstrap/pci_address.hpp"

namespace ferry {

/// A plain value, which any number of threads may read. Devices are named as `parse_pci_address` reads them.
class Topology {
 public:
  struct Location {
    /// Ids of all that holds the device, outermost first: package, NUMA domain, host bridge, PCI bridges.
    std::vector<std::uint64_t> path;
    std::vector<int> cpus;
  };
  using Locations = std::map<PciAddress, Location>;

  /// Read on the first call. If hwloc is missing or fails, the result is not `known()`.
  static const Topology& of_this_machine();

  /// From the output of `lstopo --of xml`. Throws `Error` if hwloc is missing or refuses the text.
  static Topology from_xml(std::string_view xml);

  /// One in which all devices are equally near.
  static Topology unknown(std::string why) { return {{}, std::move(why)}; }

  bool known() const { return why_unknown_.empty(); }

  /// For the log; empty if `known()`.
  const std::string& why_unknown() const { return why_unknown_; }

  /// How many levels of the machine's tree hold both devices, so more is nearer. It is 0 if they share only
  /// the machine, or if either is not in it. Branches differ in depth: compare values for the same `a`.
  int nearness(std::string_view a, std::string_view b) const;

  /// The kernel's numbers of the CPUs that the device hangs from, ascending; none if it is not found.
  std::vector<int> cpus_near(std::string_view device) const;

 private:
  Topology(Locations locations, std::string why_unknown)
      : locations_(std::move(locations)), why_unknown_(std::move(why_unknown)) {}

  const Location* find(std::string_view device) const;

  Locations locations_;
  std::string why_unknown_;
};

}  // namespace ferry
