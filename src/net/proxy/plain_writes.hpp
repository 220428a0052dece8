// Times bare writes, with no packing, credits or kernels. `ferry bench` compares a call with this baseline.
#pragma once

#include "net/proxy/links.hpp"

namespace ferry {

/// Every rank writes `messages` whole messages to each of its peers, all at once. Returns the seconds that
/// this rank took.
double time_plain_writes(Links& links, const NetBufferLayout& layout, int messages, double timeout_seconds);

}  // namespace ferry
