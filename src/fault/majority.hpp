// Which side of a network partition carries on.
#pragma once

#include "bootstrap/nodes.hpp"

namespace ferry {

/// Whether `ours` may carry on, even if `theirs` are running and ask the same. The larger side may, and in a
/// tie that of the lowest rank.
inline bool prevails(const RankSet& ours, const RankSet& theirs) {
  if (theirs.none()) return true;
  return ours.count() != theirs.count() ? ours.count() > theirs.count()
                                        : ours[ranks_in(ours | theirs).front()];
}

}  // namespace ferry
