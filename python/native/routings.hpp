// Draws the seeded routings of `ferry bench` and `ferry plan`, which are the same on any machine. The cost of
// a token grows with top-k and not with the number of experts, so a thousand ranks' batches take under a
// second.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "common/text.hpp"
#include "ferry/types.hpp"

namespace ferry {

enum class RoutingDistribution {
  kUniform,
  kGroupLimited,  ///< As DeepSeek-V3: within 4 of 8 groups of experts, while those have any left.
  kSkewed,        ///< By Zipf's law, so that the first ranks hold the hot experts.
  kZipf,          ///< The same, with the experts in an order that is drawn once for all ranks.
};

/// The C++ standard fixes the engine's sequence, but not the results of its distributions. So this class has
/// its own, which give the same numbers with any standard library.
class Rng {
 public:
  explicit Rng(std::uint64_t seed) : engine_(seed) {}

  int below(int limit) { return static_cast<int>((engine_() >> 32) * limit >> 32); }
  double fraction() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

 private:
  std::mt19937_64 engine_;
};

/// Draws expert `e` with a probability proportional to 1 / (e + 1).
class ZipfSampler {
 public:
  explicit ZipfSampler(int experts) : cdf_(experts), first_of_bucket_(4 * static_cast<size_t>(experts)) {
    double total = 0;
    for (int expert = 0; expert < experts; ++expert) cdf_[expert] = total += 1.0 / (expert + 1);
    for (double& share : cdf_) share /= total;
    int expert = 0;
    for (size_t bucket = 0; bucket < first_of_bucket_.size(); ++bucket) {
      while (cdf_[expert] * buckets() <= static_cast<double>(bucket)) ++expert;
      first_of_bucket_[bucket] = expert;
    }
  }

  int draw(Rng& rng) const {
    const double fraction = rng.fraction();
    int expert = first_of_bucket_[static_cast<size_t>(fraction * buckets())];
    while (cdf_[expert] <= fraction) ++expert;
    return expert;
  }

 private:
  double buckets() const { return static_cast<double>(first_of_bucket_.size()); }

  std::vector<double> cdf_;
  std::vector<int> first_of_bucket_;  ///< Where the search of `cdf_` starts, for equal steps of [0, 1).
};

/// Draws experts from the few groups that one token may use.
class GroupSampler {
 public:
  explicit GroupSampler(int experts) : experts_(experts) { std::iota(groups_.begin(), groups_.end(), 0); }

  /// Selects the groups for the next token, and returns how many experts they hold.
  int select_groups(Rng& rng) {
    num_selected_experts_ = 0;
    for (int i = 0; i < kSelected; ++i) {
      std::swap(groups_[i], groups_[i + rng.below(kGroups - i)]);
      num_selected_experts_ += size_of_group(groups_[i]);
    }
    return num_selected_experts_;
  }

  int draw(Rng& rng) const {
    int index = rng.below(num_selected_experts_);
    int selected = 0;
    while (index >= size_of_group(groups_[selected])) index -= size_of_group(groups_[selected++]);
    return first_of(groups_[selected]) + index;
  }

 private:
  static constexpr int kGroups = 8;
  static constexpr int kSelected = 4;

  int first_of(int group) const { return (group * experts_ + kGroups - 1) / kGroups; }
  int size_of_group(int group) const { return first_of(group + 1) - first_of(group); }

  int experts_;
  int num_selected_experts_ = 0;
  std::array<int, kGroups> groups_{};
};

/// Lists the experts from the most popular to the least.
inline std::vector<int> by_popularity(RoutingDistribution distribution, std::uint64_t seed, int experts) {
  std::vector<int> order(experts);
  std::iota(order.begin(), order.end(), 0);
  Rng rng(~seed);
  for (int i = 0; distribution == RoutingDistribution::kZipf && i < experts; ++i) {
    std::swap(order[i], order[i + rng.below(experts - i)]);
  }
  return order;
}

/// Fills `ids`, which is [tokens][topk], with distinct experts for each token. All ranks share `model_seed`.
inline void draw_routing(RoutingDistribution distribution, std::uint64_t model_seed, std::uint64_t seed,
                         int experts, int topk, std::span<std::int64_t> ids) {
  require_range("num_experts", experts, 1, kMaxExperts);
  require_range("topk", topk, 1, std::min(experts, kMaxTopk));
  Rng rng(seed);
  const ZipfSampler zipf(experts);
  const std::vector<int> order = by_popularity(distribution, model_seed, experts);
  const bool by_zipf =
      distribution == RoutingDistribution::kSkewed || distribution == RoutingDistribution::kZipf;
  GroupSampler groups(experts);
  std::vector<std::int64_t> last_token(experts, -1);
  for (std::int64_t token = 0; token < std::ssize(ids) / topk; ++token) {
    const int in_groups = distribution == RoutingDistribution::kGroupLimited ? groups.select_groups(rng) : 0;
    for (int column = 0; column < topk;) {
      const int expert = column < in_groups ? groups.draw(rng)
                         : by_zipf          ? order[zipf.draw(rng)]
                                            : rng.below(experts);
      if (std::exchange(last_token[expert], token) != token) ids[token * topk + column++] = expert;
    }
  }
}

}  // namespace ferry
