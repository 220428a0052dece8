// The version of all that ranks share. Set-up compares it, and a ticket starts with it.
#pragma once

#include <cstdint>

namespace ferry {

/// Changes with any record or layout that ranks share.
inline constexpr std::int64_t kWireVersion = 16;

}  // namespace ferry
