// Puts into words what the workers reported.
#pragma once

#include <string>
#include <vector>

#include "core/calls.hpp"

namespace ferry {

inline constexpr const char* kRecovery = "To use the exchange again, call exclude with no ranks on all ranks";

/// `excludes`: whether the `culprits` of a `PeerError` are excluded before the caller sees it.
[[noreturn]] void throw_failure(const Node& node, const std::vector<int>& culprits,
                                const std::string& network_cause, bool excludes);
std::string describe(const BadId& bad);

}  // namespace ferry
