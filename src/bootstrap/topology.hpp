// The locations of a machine's PCI devices, relative to each other and to its CPUs. Set-up chooses NICs and
// CPUs from them. They come from sysfs, so they depend on no library.
#pragma once

#include <compare>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ferry {

struct PciAddress {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the implied comparison with 0 for a null pointer.
  auto operator<=>(const PciAddress&) const = default;
};

/// Parses "0000:4f:00.0" in upper or lower case, with a domain of any width. Returns nothing for other text.
std::optional<PciAddress> parse_pci_address(std::string_view text);

/// A plain value, which any number of threads may read. Devices are named as `parse_pci_address` reads them.
class Topology {
 public:
  struct Location {
    /// The device's ancestors, outermost first: package, NUMA domain, host bridge, PCI bridges.
    std::vector<std::string> path;
    std::vector<int> cpus;
  };

  /// The first call reads the topology.
  static const Topology& of_this_machine();

  /// Reads the sysfs that is mounted at `sys`. If it lists no PCI device, the result is not `known()`, and
  /// all devices are equally near.
  explicit Topology(const std::filesystem::path& sys);

  bool known() const { return why_unknown_.empty(); }

  /// The reason for the log, or empty if `known()`.
  const std::string& why_unknown() const { return why_unknown_; }

  /// Counts the levels of the machine's tree that hold both devices, so more is nearer. It is 0 if they share
  /// only the machine, or if either is not found. Branches differ in depth, so compare only values for the
  /// same `a`.
  int nearness(std::string_view a, std::string_view b) const;

  /// The operating system's numbers of the CPUs that are local to the device, in ascending order. The list is
  /// empty if the device is not found.
  std::vector<int> cpus_near(std::string_view device) const;

  /// The GPU's position among all of the machine's, in the order of their addresses, as nvidia-smi counts
  /// them. It does not depend on which of them the process may use.
  std::optional<int> gpu_index(std::string_view device) const;

 private:
  const Location* find(std::string_view device) const;

  std::map<PciAddress, Location> locations_;
  std::set<PciAddress> gpus_;
  std::string why_unknown_;
};

}  // namespace ferry
