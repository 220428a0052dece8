#include "routings.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "common/text.hpp"
#include "ferry/types.hpp"

namespace ferry {
namespace {

/// The standard fixes the engine's sequence, but not what its distributions make of it.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  int below(int limit) { return static_cast<int>((engine_() >> 32) * limit >> 32); }
  double fraction() { return static_cast<double>(engine_() >> 11) * 0x1p-53; }

 private:
  std::mt19937_64 engine_;
};

class ZipfsLaw {
 public:
  explicit ZipfsLaw(int experts)
      : shares_up_to_(experts), first_of_bucket_(4 * static_cast<size_t>(experts)) {
    double total = 0;
    for (int expert = 0; expert < experts; ++expert) shares_up_to_[expert] = total += 1.0 / (expert + 1);
    for (double& share : shares_up_to_) share /= total;
    int expert = 0;
    for (size_t bucket = 0; bucket < first_of_bucket_.size(); ++bucket) {
      while (shares_up_to_[expert] * buckets() <= static_cast<double>(bucket)) ++expert;
      first_of_bucket_[bucket] = expert;
    }
  }

  int draw(Dice& dice) const {
    const double fraction = dice.fraction();
    int expert = first_of_bucket_[static_cast<size_t>(fraction * buckets())];
    while (shares_up_to_[expert] <= fraction) ++expert;
    return expert;
  }

 private:
  double buckets() const { return static_cast<double>(first_of_bucket_.size()); }

  std::vector<double> shares_up_to_;
  std::vector<int> first_of_bucket_;  ///< Where to start the search, for equal steps of the fraction.
};

/// The experts of the groups that one token may use.
class OpenGroups {
 public:
  explicit OpenGroups(int experts) : experts_(experts) { std::iota(groups_.begin(), groups_.end(), 0); }

  /// Returns how many experts they hold.
  int reopen(Dice& dice) {
    held_ = 0;
    for (int i = 0; i < kOpen; ++i) {
      std::swap(groups_[i], groups_[i + dice.below(kGroups - i)]);
      held_ += size_of_group(groups_[i]);
    }
    return held_;
  }

  int draw(Dice& dice) const {
    int index = dice.below(held_);
    int open = 0;
    while (index >= size_of_group(groups_[open])) index -= size_of_group(groups_[open++]);
    return first_of(groups_[open]) + index;
  }

 private:
  static constexpr int kGroups = 8;
  static constexpr int kOpen = 4;

  int first_of(int group) const { return (group * experts_ + kGroups - 1) / kGroups; }
  int size_of_group(int group) const { return first_of(group + 1) - first_of(group); }

  int experts_;
  int held_ = 0;
  std::array<int, kGroups> groups_{};
};

}  // namespace

void draw_routing(Popularity popularity, std::uint64_t seed, int experts, int topk,
                  std::span<std::int64_t> ids) {
  require_range("num_experts", experts, 1, kMaxExperts);
  require_range("topk", topk, 1, std::min(experts, kMaxTopk));
  Dice dice(seed);
  const ZipfsLaw zipf(experts);
  OpenGroups groups(experts);
  std::vector<std::int64_t> last_token(experts, -1);
  for (std::int64_t token = 0; token < std::ssize(ids) / topk; ++token) {
    const int in_groups = popularity == Popularity::kGroupLimited ? groups.reopen(dice) : 0;
    for (int column = 0; column < topk;) {
      const int expert = column < in_groups                  ? groups.draw(dice)
                         : popularity == Popularity::kSkewed ? zipf.draw(dice)
                                                             : dice.below(experts);
      if (std::exchange(last_token[expert], token) != token) ids[token * topk + column++] = expert;
    }
  }
}

}  // namespace ferry
