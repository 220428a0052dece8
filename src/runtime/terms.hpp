// How many terms a token's sum can have. See `CombineArgs::terms`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ferry/types.hpp"

namespace ferry {

/// One for each of a token's experts, nodes or ranks. A combine takes no smaller `terms`.
inline std::int32_t most_terms(Summation summation, std::int32_t topk, std::int32_t ranks,
                               std::int32_t nodes) {
  if (summation == Summation::kOnce) return topk;
  return std::min(topk, summation == Summation::kByColumn && nodes > 1 ? nodes : ranks);
}

}  // namespace ferry
