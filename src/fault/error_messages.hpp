// Turns the error words that the kernels leave in a `Report` into exceptions and their messages.
#pragma once

#include <string>
#include <vector>

#include "common/calls.hpp"

namespace ferry {

inline constexpr const char* kRecovery = "To use the exchange again, call exclude with no ranks on all ranks";

/// `cause` is the transport's error text, or the argument in which two calls differ. `excludes` says whether
/// the `failed_ranks` of a `PeerError` are excluded before the caller sees it.
[[noreturn]] void throw_failure(const Node& node, const std::vector<int>& failed_ranks,
                                const std::string& cause, bool excludes);
std::string describe(const BadId& bad);
/// These two decode fields of a `Report`. Either `overflow` or `lost_rows` may be 0.
std::string describe_overflow(uint64_t overflow, uint64_t lost_rows);
std::string describe_unsent_id(uint64_t entry);

}  // namespace ferry
