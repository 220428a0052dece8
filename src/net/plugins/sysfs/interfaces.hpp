// What the kernel knows about a NIC, and network libraries do not say.
#pragma once

#include <string>

namespace ferry {

struct InterfaceFacts {
  std::string pci;
  double gigabits = 0;
  /// A bridge with no hardware under it, such as Docker's: every host has one, and it leads to no other.
  bool local_bridge = false;
};

/// Reads a device's folder in /sys/class. What cannot be read keeps its default.
InterfaceFacts read_interface(const std::string& folder);

}  // namespace ferry
