// How ranks find each other at set-up.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ferry/types.hpp"

namespace ferry {

/// One rank's view of its peers. An exchange uses it only while it is being constructed, and for
/// `Config::grow`.
struct Group {
  int rank = 0;
  int size = 1;
  /// Collective: returns every rank's bytes in rank order. Their lengths may differ.
  std::function<std::vector<std::string>(const std::string&)> all_gather;
};

/// A group for each of `size` threads of this process. An all-gather that has waited for
/// `timeout_seconds` throws `PeerError`.
FERRY_API std::vector<Group> thread_groups(int size, double timeout_seconds = 300);

}  // namespace ferry
