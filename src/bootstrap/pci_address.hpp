// Parses PCI addresses, which CUDA, libfabric and sysfs each spell differently.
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

/// Parses "0000:4f:00.0" in upper or lower case, with a domain of any width. Returns nothing for other text.
std::optional<PciAddress> parse_pci_address(std::string_view text);

}  // namespace ferry
