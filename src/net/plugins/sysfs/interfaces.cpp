// Reads a NIC's PCI address, speed and bridge structure.
#include "net/plugins/sysfs/interfaces.hpp"

#include <filesystem>
#include <fstream>

namespace ferry {
namespace {

namespace fs = std::filesystem;

/// Returns the last PCI address on the device's path, because a virtio NIC lies one level below its PCI
/// device.
std::string pci_address(const fs::path& folder) {
  std::error_code ignored;
  std::string found;
  for (const fs::path& part : fs::canonical(folder / "device", ignored)) {
    const std::string name = part;
    if (name.size() == 12 && name[4] == ':' && name[7] == ':' && name[10] == '.') found = name;
  }
  return found;
}

/// Looks through bridges, bonds and VLANs.
bool reaches_hardware(const fs::path& folder, int max_levels) {  // NOLINT(misc-no-recursion)
  std::error_code ignored;
  if (fs::exists(folder / "device", ignored)) return true;
  if (max_levels == 0) return false;
  for (fs::directory_iterator entry(folder, ignored), end; entry != end; entry.increment(ignored)) {
    if (entry->path().filename().string().starts_with("lower_") && reaches_hardware(*entry, max_levels - 1)) {
      return true;
    }
  }
  return false;
}

}  // namespace

InterfaceFacts read_interface(const std::string& folder) {
  constexpr int kMaxLevels = 4;
  InterfaceFacts facts;
  facts.pci = pci_address(folder);
  double megabits = 0;
  if (std::ifstream(folder + "/speed") >> megabits && megabits > 0) facts.gigabits = megabits / 1000;
  std::error_code ignored;
  facts.local_bridge = fs::exists(folder + "/bridge", ignored) && !reaches_hardware(folder, kMaxLevels);
  return facts;
}

}  // namespace ferry
