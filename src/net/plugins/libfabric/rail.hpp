// The `Rail` that writes through any libfabric provider.
#pragma once

#include <memory>

#include "net/plugins/libfabric/nic_selection.hpp"
#include "net/transport.hpp"

namespace ferry::libfabric {

std::unique_ptr<Rail> open_rail(const fi_info& info, Medium medium, const Region& region, int max_arrivals);

}  // namespace ferry::libfabric
