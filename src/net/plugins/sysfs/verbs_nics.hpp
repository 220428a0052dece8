// The NICs that a library built on verbs could open, found without loading one.
#pragma once

#include <filesystem>
#include <vector>

#include "bootstrap/nic.hpp"

namespace ferry {

enum class NicVendor { kAny, kMellanox, kEfa };

/// Those with an active port and a device file that this process may open, by name. A container sees all of
/// its host's in sysfs. `root` holds `sys` and `dev`.
std::vector<Nic> verbs_nics(NicVendor vendor, const std::filesystem::path& root = "/");

}  // namespace ferry
