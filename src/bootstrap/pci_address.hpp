// PCI addresses, which CUDA, libfabric and sysfs each spell differently.
#pragma once

#include <compare>
#include <optional>
#include <string_view>

namespace ferry {

struct PciAddress {
  unsigned domain = 0;
  unsigned bus = 0;
  unsigned device = 0;
  unsigned function = 0;

  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the implied comparison with 0 for a null pointer.
  auto operator<=>(const PciAddress&) const = default;
};

/// Reads "0000:4f:00.0" in either case, with a domain of any width. Other text gives nothing.
std::optional<PciAddress> parse_pci_address(std::string_view text);

}  // namespace ferry
