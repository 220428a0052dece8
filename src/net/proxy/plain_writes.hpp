// The yardstick for a network: writes alone, with no packing, credits or warps.
#pragma once

#include "net/proxy/links.hpp"

namespace ferry {

/// Every rank writes `messages` whole messages to each of its peers, all at once. Returns this rank's
/// seconds.
double time_plain_writes(Links& links, const NetBufferLayout& layout, int messages, double timeout_seconds);

}  // namespace ferry
