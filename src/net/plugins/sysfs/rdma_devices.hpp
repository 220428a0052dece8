// Lists the host's RDMA devices from sysfs, whether or not any library can use them.
#pragma once

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace ferry {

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

}  // namespace ferry
