// Walks hwloc's tree from each PCI device up to the root.
#include "bootstrap/hwloc_reader.hpp"

#include <algorithm>
#include <mutex>
#include <string>

#include "bootstrap/hwloc_library.hpp"
#include "ferry/error.hpp"

namespace ferry {
namespace {

/// hwloc's built-in parser refuses comments, and the blank lines that they would leave before the root.
std::string without_comments(std::string_view xml) {
  std::string text;
  while (true) {
    const size_t start = xml.find("<!--");
    const size_t end = xml.find("-->", start);
    if (end == std::string_view::npos) return text.append(xml);
    text.append(xml.substr(0, start));
    xml.remove_prefix(std::min(xml.find_first_not_of(" \t\r\n", end + 3), xml.size()));
  }
}

Topology::Location location_of(const HwlocLibrary& hwloc, const hwloc_obj& device) {
  Topology::Location location;
  hwloc_const_cpuset_t cpus = nullptr;  // A bridge has no CPU set.
  for (const hwloc_obj* holder = device.parent; holder != nullptr; holder = holder->parent) {
    if (cpus == nullptr) cpus = holder->cpuset;
    if (holder->parent != nullptr) location.path.push_back(holder->gp_index);
  }
  std::ranges::reverse(location.path);
  for (int cpu = hwloc.bitmap_next(cpus, -1); cpu >= 0; cpu = hwloc.bitmap_next(cpus, cpu)) {
    location.cpus.push_back(cpu);
  }
  return location;
}

}  // namespace

Topology::Locations read_with_hwloc(std::optional<std::string_view> xml) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const HwlocLibrary& hwloc = HwlocLibrary::get();
  const std::string text = without_comments(xml.value_or(""));
  const HwlocLibrary::Tree tree = hwloc.new_tree();

  // Ranks in different cgroups must see the same tree, or they would not agree on who gets which NIC.
  hwloc.topology_set_flags(tree.get(), HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  for (const hwloc_obj_type_t type : {HWLOC_OBJ_BRIDGE, HWLOC_OBJ_PCI_DEVICE}) {
    hwloc.topology_set_type_filter(tree.get(), type, HWLOC_TYPE_FILTER_KEEP_ALL);
  }

  const int size_with_zero = static_cast<int>(text.size() + 1);
  if ((xml && hwloc.topology_set_xmlbuffer(tree.get(), text.c_str(), size_with_zero) != 0) ||
      hwloc.topology_load(tree.get()) != 0) {
    throw Error(xml ? "hwloc cannot read this XML; write it with `lstopo --of xml` of hwloc 2"
                    : "hwloc cannot read this machine's topology; check that /sys is mounted");
  }

  Topology::Locations locations;
  const hwloc_obj* device = hwloc.get_obj_by_depth(tree.get(), HWLOC_TYPE_DEPTH_PCI_DEVICE, 0);
  for (; device != nullptr; device = device->next_cousin) {
    const auto& pci = device->attr->pcidev;
    locations[{pci.domain, pci.bus, pci.dev, pci.func}] = location_of(hwloc, *device);
  }
  return locations;
}

}  // namespace ferry
