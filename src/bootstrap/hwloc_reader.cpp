// Reads the locations of PCI devices from hwloc, for `Topology`. It is built only if hwloc's header is found.

#include <hwloc.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>

#include "bootstrap/dynamic_library.hpp"
#include "bootstrap/extra_variables.hpp"
#include "bootstrap/topology.hpp"

namespace ferry {
namespace {

constexpr const char* kHwlocName = "libhwloc.so.15";  // This is the name of every hwloc 2.x.

/// The functions of libhwloc that Ferry calls. The library is loaded at run time, because it is optional. Its
/// inline helpers call into it directly, so they cannot be used beside this table.
struct HwlocLibrary {
  using Tree = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

  Symbol find(const char* name) const {
    if (handle != nullptr) return find_symbol(handle, name, kHwlocName, "; install hwloc 2.1 or later");
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps this message for each thread.
    throw Error(concat("cannot load hwloc (", dlerror(), "); install it (Debian: libhwloc15)"));
  }

  /// Returns a tree that is not loaded yet. Loading it will touch no GPU and no thread's binding. Only one
  /// thread at a time may call this.
  Tree new_tree() const {
    hwloc_topology_t tree = nullptr;
    {
      // `hwloc_topology_init` opens every plugin, and with them the GPU vendors' libraries, unless the
      // environment points it elsewhere.
      const ExtraVariables no_plugins(ExtraVariables::Map{{"HWLOC_PLUGINS_PATH", "/dev/null"}});
      if (topology_init(&tree) != 0) throw Error("hwloc could not start");
    }
    // The GPU components may be built in, or already opened for MPI. "x86" moves the thread to each CPU in
    // turn. The "linux" component finds all that is needed. A name that this hwloc lacks fails harmlessly.
    for (const char* component : {"cuda", "nvml", "opencl", "gl", "rsmi", "levelzero", "x86"}) {
      topology_set_components(tree, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
    }
    return {tree, topology_destroy};
  }

  void* handle = dlopen(kHwlocName, RTLD_NOW | RTLD_LOCAL);
  decltype(&hwloc_topology_init) topology_init = find("hwloc_topology_init");
  decltype(&hwloc_topology_destroy) topology_destroy = find("hwloc_topology_destroy");
  decltype(&hwloc_topology_set_components) topology_set_components = find("hwloc_topology_set_components");
  decltype(&hwloc_topology_set_flags) topology_set_flags = find("hwloc_topology_set_flags");
  decltype(&hwloc_topology_set_type_filter) topology_set_type_filter = find("hwloc_topology_set_type_filter");
  decltype(&hwloc_topology_set_xmlbuffer) topology_set_xmlbuffer = find("hwloc_topology_set_xmlbuffer");
  decltype(&hwloc_topology_load) topology_load = find("hwloc_topology_load");
  decltype(&hwloc_get_obj_by_depth) get_obj_by_depth = find("hwloc_get_obj_by_depth");
  decltype(&hwloc_bitmap_next) bitmap_next = find("hwloc_bitmap_next");
};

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

Topology::Locations Topology::read_locations(std::optional<std::string_view> xml) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static const HwlocLibrary hwloc;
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
