// Puts into words what the workers reported.
#pragma once

#include <string>

#include "core/calls.hpp"

namespace ferry {

[[noreturn]] void throw_failure(const Node& node);
std::string describe(const BadId& bad);

}  // namespace ferry
