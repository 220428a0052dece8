// Copies the places of PCI devices out of hwloc's tree.
#pragma once

#include <optional>
#include <string_view>

#include "bootstrap/topology.hpp"

namespace ferry {

/// Of the machine that `xml` describes, or else of this one. Throws `Error`. Any thread may call it.
Topology::Locations read_with_hwloc(std::optional<std::string_view> xml);

}  // namespace ferry
