// The locations of a machine's PCI devices, relative to each other and to its CPUs. Set-up chooses NICs and
// CPUs from them.
#pragma once

#include <compare>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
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
    /// The ids of the device's ancestors, outermost first: package, NUMA domain, host bridge, PCI bridges.
    std::vector<std::uint64_t> path;
    std::vector<int> cpus;
  };
  using Locations = std::map<PciAddress, Location>;

  /// The first call reads the topology. If hwloc is missing or fails, the result is not `known()`.
  static const Topology& of_this_machine();

  /// Reads the output of `lstopo --of xml`. Throws `Error` if hwloc is missing or refuses the text.
  static Topology from_xml(std::string_view xml);

  /// Returns a topology in which all devices are equally near.
  static Topology unknown(std::string why) { return {{}, std::move(why)}; }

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

 private:
  Topology(Locations locations, std::string why_unknown)
      : locations_(std::move(locations)), why_unknown_(std::move(why_unknown)) {}

  /// Reads the machine that `xml` describes, or else this one. Throws `Error`. Any thread may call it.
  static Locations read_locations(std::optional<std::string_view> xml);
  const Location* find(std::string_view device) const;

  Locations locations_;
  std::string why_unknown_;
};

}  // namespace ferry
