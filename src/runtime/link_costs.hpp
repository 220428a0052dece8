// Runs the link's probe on each rank in turn, in memory that it maps for that alone.
#pragma once

#include "runtime/rank_context.hpp"

namespace ferry {

/// See `Exchange::measure_link`.
std::vector<LinkCosts> measure_link_costs(RankContext& context, const Group& group);

}  // namespace ferry
