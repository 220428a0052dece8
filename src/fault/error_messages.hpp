// Turns the error words that the kernels leave in a `Report` into exceptions and their messages.
#pragma once

#include <string>

#include "common/calls.hpp"
#include "fault/failure_detector.hpp"

namespace ferry {

/// The last sentence of a failure that names no rank to exclude. See `Exchange::set_remedy`.
inline std::string recovery_or(const std::string& given_remedy) {
  return given_remedy.empty() ? "To use the exchange again, call exclude with no ranks on all ranks"
                              : given_remedy;
}

/// The diagnosis's cause may also be the transport's error text. `excludes` says whether the ranks of a
/// `PeerError` are excluded before the caller sees it.
[[noreturn]] void throw_failure(const Node& node, const FailureDetector::Diagnosis& diagnosis, bool excludes,
                                const std::string& given_remedy);
std::string describe(const BadId& bad);
/// These two decode fields of a `Report`. Either `overflow` or `lost_rows` may be 0.
std::string describe_overflow(uint64_t overflow, uint64_t lost_rows);
std::string describe_unsent_id(uint64_t entry);

}  // namespace ferry
