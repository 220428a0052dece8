// Lists the NICs that a library built on verbs could open, without loading such a library.
#pragma once

#include <filesystem>
#include <vector>

#include "bootstrap/nic.hpp"

namespace ferry {

enum class NicVendor { kAny, kMellanox, kEfa };

/// Returns, sorted by name, the NICs that have an active port and a device file that this process may open.
/// The file matters because a container sees all of its host's NICs in sysfs. `root` holds `sys` and `dev`.
std::vector<Nic> verbs_nics(NicVendor vendor, const std::filesystem::path& root = "/");

}  // namespace ferry
