// The parser of PCI addresses.
#include "bootstrap/pci_address.hpp"

#include <charconv>

namespace ferry {

std::optional<PciAddress> parse_pci_address(std::string_view text) {
  // Takes a hexadecimal number, and the separator after it, off the front of `text`.
  const auto take = [&text](unsigned& field, std::string_view separator) {
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), field, 16);
    text.remove_prefix(end - text.data());
    if (error != std::errc{} || !text.starts_with(separator)) return false;
    text.remove_prefix(separator.size());
    return true;
  };
  PciAddress address;
  const bool read = take(address.domain, ":") && take(address.bus, ":") && take(address.device, ".") &&
                    take(address.function, "");
  if (!read || !text.empty()) return std::nullopt;
  return address;
}

}  // namespace ferry
