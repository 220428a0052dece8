#include "bootstrap/topology.hpp"

#include <algorithm>
#include <charconv>

#include "ferry/error.hpp"

namespace ferry {

#ifndef FERRY_WITH_HWLOC
Topology::Locations Topology::read_locations(std::optional<std::string_view> /*xml*/) {
  throw Error("this build of Ferry has no hwloc; install its headers and build with FERRY_HWLOC=ON");
}
#endif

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

const Topology& Topology::of_this_machine() {
  static const Topology machine = []() -> Topology {
    try {
      return {read_locations(std::nullopt), ""};
    } catch (const Error& error) {
      return unknown(error.what());
    }
  }();
  return machine;
}

Topology Topology::from_xml(std::string_view xml) { return {read_locations(xml), ""}; }

int Topology::nearness(std::string_view a, std::string_view b) const {
  const Location* first = find(a);
  const Location* second = find(b);
  if (first == nullptr || second == nullptr) return 0;
  return static_cast<int>(std::ranges::mismatch(first->path, second->path).in1 - first->path.begin());
}

std::vector<int> Topology::cpus_near(std::string_view device) const {
  const Location* location = find(device);
  return location == nullptr ? std::vector<int>{} : location->cpus;
}

const Topology::Location* Topology::find(std::string_view device) const {
  const std::optional<PciAddress> address = parse_pci_address(device);
  const auto found = address ? locations_.find(*address) : locations_.end();
  return found == locations_.end() ? nullptr : &found->second;
}

}  // namespace ferry
