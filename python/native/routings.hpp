// Draws the seeded routings of `ferry bench` and `ferry plan`, which are the same on any machine. The cost of
// a token grows with top-k and not with the number of experts, so a thousand ranks' batches take under a
// second.
#pragma once

#include <cstdint>
#include <span>

namespace ferry {

enum class RoutingDistribution {
  kUniform,
  kGroupLimited,  ///< As DeepSeek-V3: within 4 of 8 groups of experts, while those have any left.
  kSkewed,        ///< By Zipf's law, so that the first ranks hold the hot experts.
};

/// Fills `ids`, which is [tokens][topk], with distinct experts for each token.
void draw_routing(RoutingDistribution distribution, std::uint64_t seed, int experts, int topk,
                  std::span<std::int64_t> ids);

}  // namespace ferry
