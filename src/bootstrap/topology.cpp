// Answers queries about the topology, which hwloc supplies if the build has it.
#include "bootstrap/topology.hpp"

#include <algorithm>
#include <optional>

#include "bootstrap/hwloc_reader.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

Topology::Locations read_locations([[maybe_unused]] std::optional<std::string_view> xml) {
#ifdef FERRY_WITH_HWLOC
  return read_with_hwloc(xml);
#else
  throw Error("this build of Ferry has no hwloc; install its headers and build with FERRY_HWLOC=ON");
#endif
}

}  // namespace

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
