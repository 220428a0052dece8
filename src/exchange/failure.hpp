// Puts into words what the workers reported.
#pragma once

#include <string>

#include "core/calls.hpp"

namespace ferry {

[[noreturn]] void throw_failure(const Node& node, const std::string& network_cause);
std::string describe(const BadId& bad);

}  // namespace ferry
