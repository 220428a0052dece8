// Reads from sysfs the facts about a NIC that network libraries do not report.
#pragma once

#include <string>

namespace ferry {

struct InterfaceFacts {
  std::string pci;
  double gigabits = 0;
  /// Set for a bridge with no hardware under it, such as Docker's. Every host has one, and it leads to no
  /// other host.
  bool local_bridge = false;
};

/// Reads a device's folder in /sys/class. What cannot be read keeps its default.
InterfaceFacts read_interface(const std::string& folder);

}  // namespace ferry
