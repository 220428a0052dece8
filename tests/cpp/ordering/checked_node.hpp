// Runs up to four ranks on `CheckedWarp`s. Only one warp or one rank's host runs at a time, in an order
// that a seed decides, so a run always finds the same races and the same costs. A kernel comes after all that
// its rank did before it, and is no fence towards other ranks.
#pragma once

#include <map>

#include "ordering/checked_warp.hpp"
#include "support/harness.hpp"

namespace ferry::test {

struct CheckedOptions {
  int ranks = 3;
  Config config{};
  bool push = false;
  uint64_t first_epoch = 0;
  /// With 0, all warps keep pace, and each kernel has two blocks of two warps. Any other seed draws each
  /// kernel's grid and tuning, and holds warps up for long enough that the fast paths give up.
  unsigned seed = 0;
  std::optional<Site> removed{};
  bool local_pass = false;
  bool overlap_passes = false;
};

struct Findings {
  std::vector<std::string> races;
  std::set<Site> reached;
  std::vector<std::map<uint64_t, Cost>> costs;  ///< By rank and epoch.
};

/// `body` must not wait for another rank's host, as `Rank::barrier` does.
Findings run_checked_node(const CheckedOptions& options, const std::function<void(Rank&, Exchange&)>& body);

/// The same with one kernel on each rank, in place of calls.
Findings run_checked_kernel(const CheckedOptions& options,
                            const std::function<void(CheckedWarp&, const Node&)>& kernel);

}  // namespace ferry::test
