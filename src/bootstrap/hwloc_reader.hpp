// Reads the locations of PCI devices from hwloc, for `Topology`.
#pragma once

#include <optional>
#include <string_view>

#include "bootstrap/topology.hpp"

namespace ferry {

/// Reads the machine that `xml` describes, or else this one. Throws `Error`. Any thread may call it.
Topology::Locations read_with_hwloc(std::optional<std::string_view> xml);

}  // namespace ferry
