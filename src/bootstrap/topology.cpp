#include "bootstrap/topology.hpp"

#include <algorithm>
#include <optional>

#include "bootstrap/hwloc_reader.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

Topology::Places read_places([[maybe_unused]] std::optional<std::string_view> xml) {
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
      return {read_places(std::nullopt), ""};
    } catch (const Error& error) {
      return unknown(error.what());
    }
  }();
  return machine;
}

Topology Topology::from_xml(std::string_view xml) { return {read_places(xml), ""}; }

int Topology::nearness(std::string_view a, std::string_view b) const {
  const Place* first = find(a);
  const Place* second = find(b);
  if (first == nullptr || second == nullptr) return 0;
  return static_cast<int>(std::ranges::mismatch(first->path, second->path).in1 - first->path.begin());
}

std::vector<int> Topology::cpus_near(std::string_view device) const {
  const Place* place = find(device);
  return place == nullptr ? std::vector<int>{} : place->cpus;
}

const Topology::Place* Topology::find(std::string_view device) const {
  const std::optional<PciAddress> address = parse_pci_address(device);
  const auto found = address ? places_.find(*address) : places_.end();
  return found == places_.end() ? nullptr : &found->second;
}

}  // namespace ferry
