// Checks the arguments of a combine, and turns them into what its kernel takes.
#pragma once

#include "common/calls.hpp"
#include "ferry/exchange.hpp"

namespace ferry {

inline constexpr const char* kSummationWords[] = {"kByRank", "kByColumn", "kOnce", "kFlat"};

/// Fills all that follows from the arguments alone. `rows` is the number that the route's dispatch gave, and
/// `split` says whether the call runs in two halves.
CombineCall make_combine_call(const CombineArgs& args, const RouteView& route, int64_t rows, const Node& node,
                              bool split);

}  // namespace ferry
