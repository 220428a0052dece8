// Reads the host's NICs from sysfs. That needs no network library, and gives facts that those do not report.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "bootstrap/nic.hpp"

namespace ferry {

struct InterfaceFacts {
  std::string pci;
  double gigabits = 0;
  /// Set for a bridge with no hardware under it, such as Docker's. Every host has one, and it leads to no
  /// other host.
  bool local_bridge = false;
  /// Set for a RoCE port whose Ethernet interface has no IP address. Its link is up, but nothing is routed to
  /// it.
  bool unaddressed = false;
};

/// Returns the last PCI address on the device's path, because a virtio NIC lies one level below its PCI
/// device.
inline std::string pci_address_in(const std::filesystem::path& folder) {
  std::error_code ignored;
  std::string found;
  for (const std::filesystem::path& part : std::filesystem::canonical(folder / "device", ignored)) {
    const std::string name = part;
    if (name.size() == 12 && name[4] == ':' && name[7] == ':' && name[10] == '.') found = name;
  }
  return found;
}

/// Looks through bridges, bonds and VLANs.
// NOLINTNEXTLINE(misc-no-recursion)
inline bool reaches_hardware(const std::filesystem::path& folder, int max_levels) {
  std::error_code ignored;
  if (std::filesystem::exists(folder / "device", ignored)) return true;
  if (max_levels == 0) return false;
  for (std::filesystem::directory_iterator entry(folder, ignored), end; entry != end;
       entry.increment(ignored)) {
    if (entry->path().filename().string().starts_with("lower_") && reaches_hardware(*entry, max_levels - 1)) {
      return true;
    }
  }
  return false;
}

/// The kernel gives a RoCE port a GID for each IP address, beside the link-local ones that it always has.
inline bool is_unaddressed_roce(const std::filesystem::path& port) {
  std::string layer;
  std::ifstream(port / "link_layer") >> layer;
  if (layer != "Ethernet") return false;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(port / "gids", ignored)) {
    std::string gid;
    std::ifstream(entry.path()) >> gid;
    if (gid.find_first_not_of("0:") != std::string::npos && !gid.starts_with("fe80:")) return false;
  }
  return true;
}

/// Reads a device's folder in /sys/class. What cannot be read keeps its default.
inline InterfaceFacts read_interface(const std::string& folder) {
  constexpr int kMaxLevels = 4;
  InterfaceFacts facts;
  facts.pci = pci_address_in(folder);
  double megabits = 0;
  if (std::ifstream(folder + "/speed") >> megabits && megabits > 0) facts.gigabits = megabits / 1000;
  std::error_code ignored;
  facts.local_bridge =
      std::filesystem::exists(folder + "/bridge", ignored) && !reaches_hardware(folder, kMaxLevels);
  facts.unaddressed = is_unaddressed_roce(folder + "/ports/1");
  return facts;
}

inline constexpr const char* kRdmaFolder = "/sys/class/infiniband";

/// Returns the sorted names of the devices whose first port is active. Today's devices have one port each.
inline std::vector<std::string> rdma_devices(const std::filesystem::path& folder = kRdmaFolder) {
  constexpr int kActive = 4;
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& device : std::filesystem::directory_iterator(folder, ignored)) {
    if (int state = 0; std::ifstream(device.path() / "ports/1/state") >> state && state == kActive) {
      names.push_back(device.path().filename());
    }
  }
  std::sort(names.begin(), names.end());
  return names;
}

enum class NicVendor { kAny, kMellanox, kEfa };

/// Returns, sorted by name, the NICs that have an active port and a device file that this process may open.
/// The file matters because a container sees all of its host's NICs in sysfs. `root` holds `sys` and `dev`.
inline std::vector<Nic> verbs_nics(NicVendor vendor, const std::filesystem::path& root = "/") {
  const std::filesystem::path devices = root / std::filesystem::path(kRdmaFolder).relative_path();
  std::vector<Nic> nics;
  std::error_code ignored;
  for (const std::string& name : rdma_devices(devices)) {
    const std::filesystem::path pci_device = devices / name / "device";
    const std::filesystem::path driver =
        std::filesystem::read_symlink(pci_device / "driver", ignored).filename();
    if (vendor != NicVendor::kAny && driver != (vendor == NicVendor::kEfa ? "efa" : "mlx5_core")) continue;
    for (const std::filesystem::directory_entry& verbs :
         std::filesystem::directory_iterator(root / "sys/class/infiniband_verbs", ignored)) {
      std::string owner;
      std::ifstream(verbs.path() / "ibdev") >> owner;
      const std::filesystem::path file = root / "dev/infiniband" / verbs.path().filename();
      if (owner != name || access(file.c_str(), R_OK | W_OK) != 0) continue;
      const InterfaceFacts facts = read_interface(devices / name);
      Nic& nic = nics.emplace_back(Nic{name, facts.pci});
      nic.by_default = !facts.unaddressed;
      std::ifstream(devices / name / "ports/1/rate") >> nic.gigabits;
      nic.rdma = nic.device_memory = true;
    }
  }
  return nics;
}

}  // namespace ferry
